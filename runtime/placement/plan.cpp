#include "runtime/placement/plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <ranges>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "runtime/placement/offload_plan.h"
#include "weights/file.h"

namespace tessera {
namespace {

constexpr double kLikeSpeeds = 1.15;    // Within this, a difference is not worth an uneven split.
constexpr double kUnequalSpeeds = 1.5;  // Past this, the slower device is best left only experts.

// If it can, a split leaves other programs this share of its weights' size, or what defaults spare.
constexpr size_t kMarginShare = 16;

constexpr size_t kLeastUsefulVram = size_t{1} << 30;

// The tokens of KV cache that a placement must leave memory for, beside a margin. Empty: the fewest
// that would run, and no margin.
using Context = std::optional<int>;
constexpr Context kUsualContexts[] = {kAmplePoolTokens, {}};

using Names = std::vector<std::string>;

// Two-device splits of one kind (layers or experts), by a growing share for the first device.
struct Splits {
  int count = 0;
  int best = 0;  // The best index with unlimited memory.
  std::function<Placement(int)> make;
};

class Planner {
 public:
  Planner(const Footprint& model, const RunnerOptions& options, const Machine& machine,
          const RoutingCounts& counts)
      : model_(model),
        options_(options),
        machine_(machine),
        counts_(counts),
        layers_(model.shape.layer_count()),
        has_experts_(model.weights.largest_experts().count > 0) {}

  // GPUs alone come first, then GPUs with offloaded weights, and last the CPU as a device.
  Placement plan() {
    check_options();
    if (options_.split == SplitMode::kTensor)
      if (const Names names = ranks(); names.size() > 1) return by_tensors(names);
    if (chooses_cards() && !experts_on_cpu())
      if (const std::optional<Placement> found = with_longest_context()) return *found;
    const std::vector<Names> lists = candidates();
    if (may_offload()) {
      for (const Names& names : lists) {
        if (!is_gpu(names.back())) continue;
        if (names.size() == 1 && !fits_with_ease(model_, options_, machine_, names[0])) continue;
        if (const std::optional<Placement> found = plan_over(names)) return *found;
      }
      const Names named = split_list(options_.device);
      const bool several = named.size() > 1 && options_.split != SplitMode::kNone;
      const Names gpus = chooses_cards() ? cards() : several ? named : Names{lists.front().front()};
      if (const auto found = plan_offload(model_, options_, machine_, gpus)) return *found;
    }
    for (const Names& names : lists)
      if (const std::optional<Placement> found = plan_over(names)) return *found;
    refuse_model();
  }

 private:
  std::optional<Placement> plan_over(const Names& names) {
    if (names.size() == 1) return plan_over(names, {});
    for (const Context context : kUsualContexts)
      if (std::optional<Placement> found = plan_over(names, context)) return found;
    return std::nullopt;
  }

  std::optional<Placement> plan_over(const Names& names, Context context) {
    if (names.size() == 1)
      return fits(whole_on(names[0]), context) ? std::optional(whole_on(names[0])) : std::nullopt;
    if (names.size() > 2) return pipeline_over(names, context);
    for (const Splits& splits : splits_over(names))
      if (std::optional<Placement> found = search(splits, context)) return found;
    return std::nullopt;
  }

  // Whether there are several GPUs, and no flag says which to use.
  bool chooses_cards() const {
    return options_.device.empty() && options_.shares.empty() &&
           options_.split != SplitMode::kNone && !layers_on_cpu() &&
           std::ranges::count_if(machine_.devices, [](const auto& name) { return is_gpu(name); }) >
               1;
  }

  bool is_usable(const std::string& name) const {
    return is_gpu(name) && machine_.free_memory(name) >= kLeastUsefulVram;
  }
  bool is_card(const std::string& name) const {
    return is_usable(name) && !machine_.is_integrated(name);
  }

  // The discrete GPUs that can be used, or else the first device.
  Names cards() const {
    Names names = machine_.devices;
    std::erase_if(names, [&](const std::string& name) { return !is_card(name); });
    return names.empty() ? Names{machine_.devices.front()} : names;
  }

  // One card if it holds the whole context, which spares opening the others. Otherwise all of them,
  // unless some card is so small that a split would shorten the KV cache.
  std::optional<Placement> with_longest_context() {
    const auto on_one_card = [&](int tokens) -> std::optional<Placement> {
      for (const std::string& name : machine_.devices)
        if (is_card(name) && fits(whole_on(name), tokens)) return whole_on(name);
      return std::nullopt;
    };
    if (std::optional<Placement> found = on_one_card(model_.shape.context)) return found;
    const Names all = cards();
    if (all.size() == 1 || cuts().empty()) return std::nullopt;
    for (int tokens = std::max(model_.shape.context, kAmplePoolTokens); tokens >= kAmplePoolTokens;
         tokens -= tokens / 8) {
      if (std::optional<Placement> found = plan_over(all, tokens)) return found;
      if (std::optional<Placement> found = on_one_card(tokens)) return found;
    }
    return std::nullopt;
  }

  // Whoever names the CPU as a device, or gives shares, wants each device to compute its part.
  bool may_offload() const {
    const Names named = split_list(options_.device);
    const bool chooses =
        !options_.gpu_layers && options_.fit && options_.split != SplitMode::kExpert;
    return std::ranges::count(named, "cpu") == 0 && is_gpu(machine_.devices.front()) &&
           !has_shares() && options_.gpu_layers != 0 &&
           (chooses || layers_on_cpu() || experts_on_cpu());
  }

  bool layers_on_cpu() const { return options_.gpu_layers && *options_.gpu_layers < layers_; }
  bool experts_on_cpu() const {
    return std::ranges::any_of(std::views::iota(0, layers_), [&](int layer) {
      return options_.experts_on_host(layer) && model_.weights.layers[layer].experts.count > 0;
    });
  }
  bool has_shares() const {
    return std::ranges::any_of(options_.shares | std::views::drop(1),
                               [](double share) { return share > 0; });
  }

  // The lists of devices to try, in order.
  std::vector<Names> candidates() const {
    Names names = split_list(options_.device);
    const bool named = !names.empty();
    if (!named) names = machine_.devices;
    const std::string first = names.front();
    if (layers_on_cpu() || experts_on_cpu()) {
      if (named && names.size() > 1 && is_gpu(names[1]) && (layers_on_cpu() || !may_offload()))
        throw FlagError(
            "-ngl and --n-cpu-moe make the CPU the second device, so "
            "--device cannot name another; see -ts and -sm expert");
      const bool only_cpu = options_.gpu_layers == 0 || (!is_gpu(first) && names.size() == 1);
      return {only_cpu ? Names{"cpu"} : Names{first, "cpu"}};
    }
    // Whoever asks for every layer on a GPU, or for shares, does not want the CPU unasked.
    if ((options_.gpu_layers || !options_.fit || (!named && has_shares())) && names.size() > 1 &&
        !is_gpu(names.back()) && !(named && options_.split == SplitMode::kExpert))
      names.pop_back();
    if (options_.split == SplitMode::kNone || (!options_.shares.empty() && !has_shares()))
      return {{first}};
    if (has_shares()) return {with_shares(names)};
    if (named) return {names};

    const Names discrete = cards();
    std::vector<Names> lists;
    for (const std::string& name : discrete) lists.push_back({name});
    if (discrete.size() > 1 && !cuts().empty()) lists.push_back(discrete);
    for (const std::string& name : names) {
      if (std::ranges::count(discrete, name) > 0) continue;
      if (!is_gpu(name)) lists.push_back({discrete.front(), name});
      if (is_usable(name)) lists.emplace_back(discrete).push_back(name);
    }
    return lists;
  }

  // Those of `names` whose share is not zero.
  Names with_shares(const Names& names) const {
    Names sharing;
    for (size_t i = 0; i < options_.shares.size(); ++i) {
      if (options_.shares[i] == 0) continue;
      if (i >= names.size())
        throw FlagError(fmt::format(
            "-ts gives {} shares, but the only {} {}; see --device", options_.shares.size(),
            names.size() == 1 ? "device is" : "devices are", fmt::join(names, ", ")));
      sharing.push_back(names[i]);
    }
    if (!options_.device.empty() && names.size() > options_.shares.size())
      throw FlagError("-ts needs a share for each device of --device");
    return sharing;
  }

  // The devices of a tensor split.
  Names ranks() const {
    const Names named = split_list(options_.device);
    const bool picked = !named.empty() || !options_.shares.empty();
    Names names = !named.empty() ? named : picked ? machine_.devices : cards();
    if (!options_.shares.empty()) names = with_shares(names);
    const size_t wanted = options_.tensor_parallel > 0 ? options_.tensor_parallel : names.size();
    if (names.size() < wanted || (picked && names.size() > wanted))
      throw FlagError(fmt::format("--tensor-parallel-size is {}, but the devices to use are {}",
                                  wanted, fmt::join(names, ", ")));
    names.resize(wanted);
    if (const size_t cpus = std::ranges::count(names, "cpu"); cpus > 0 && cpus < names.size())
      throw FlagError("-sm tensor cannot join a GPU and the CPU; use -sm layer");
    if (names.size() > kMaxRanks)
      throw FlagError(fmt::format("-sm tensor takes at most {} devices", kMaxRanks));
    return names;
  }

  // The shares are those of -ts, or else go by speed if that leaves each device memory to spare.
  Placement by_tensors(const Names& names) const {
    constexpr double kMostForWeights = 0.8;
    Placement placement{.shares = shares()};
    for (const std::string& name : names) placement.rows.push_back({name, {0, layers_}});
    if (has_shares()) return placement;
    std::vector<double> speeds = each(names, machine_.speed);
    if (std::ranges::max(speeds) <= kLikeSpeeds * std::ranges::min(speeds))
      speeds.assign(names.size(), 1);
    const std::vector<double> free = each(names, machine_.free_memory);
    const double bytes_each = static_cast<double>(model_.weights_on(whole_on(names[0]), 0)) /
                              std::reduce(speeds.begin(), speeds.end());
    const bool ample = std::ranges::equal(speeds, free, [&](double speed, double bytes) {
      return speed * bytes_each <= kMostForWeights * bytes;
    });
    placement.shares = ample ? speeds : free;
    return placement;
  }

  template <class Figure>
  static std::vector<double> each(const Names& names, const Figure& figure) {
    std::vector<double> figures(names.size());
    std::ranges::transform(names, figures.begin(), figure);
    return figures;
  }

  void check_options() const {
    const auto forbid = [](bool condition, const char* message) {
      if (condition) throw FlagError(message);
    };
    const SplitMode mode = options_.split;
    const size_t devices =
        options_.shares.empty() ? split_list(options_.device).size() : shares().size();
    forbid(devices > 2 && (mode == SplitMode::kExpert || layers_on_cpu() ||
                           (experts_on_cpu() && !may_offload())),
           "more than two devices can only share the layers: leave out -sm expert, -ngl N and "
           "--n-cpu-moe");
    forbid(!options_.shares.empty() && std::ranges::max(options_.shares) <= 0,
           "-ts needs a share above zero");
    forbid(mode == SplitMode::kExpert && !has_experts_,
           "-sm expert needs a model with experts; use -sm layer");
    forbid(layers_on_cpu() && options_.gpu_layers > 0 &&
               (mode == SplitMode::kExpert || (experts_on_cpu() && !may_offload())),
           "-ngl then splits the layers, so it cannot go with -sm expert, nor with --n-cpu-moe if "
           "--device names the CPU");
    forbid(mode == SplitMode::kTensor && (layers_on_cpu() || experts_on_cpu()),
           "-sm tensor keeps every weight on its devices: leave out -ngl N and --n-cpu-moe, or use "
           "-sm layer");
    forbid(has_shares() && (layers_on_cpu() || experts_on_cpu()),
           "-ts cannot go with -ngl N or --n-cpu-moe, which give the shares themselves");
  }

  // The kinds of split to try, in order.
  std::vector<Splits> splits_over(Names names) const {
    if (layers_on_cpu()) return {by_layers(names, 0)};
    if (experts_on_cpu()) return {cpu_experts(names)};
    const double first_share = has_shares() ? given_share() : share_by_speed(names);
    if (options_.split == SplitMode::kExpert) return {by_experts(names, first_share)};
    if (options_.split == SplitMode::kLayer || has_shares() || !has_experts_)
      return {by_layers(names, first_share)};

    std::vector<Splits> kinds;
    if (!cuts().empty()) kinds.push_back(by_layers(names, first_share));
    const bool swap = first_share < 0.5 && options_.device.empty() && is_gpu(names[1]);
    if (swap) std::swap(names[0], names[1]);
    const double share = swap ? 1 - first_share : first_share;
    const bool unequal = share > kUnequalSpeeds * (1 - share);
    kinds.insert(unequal ? kinds.begin() : kinds.end(), by_experts(names, share));
    return kinds;
  }

  // The shares of -ts that are not zero.
  std::vector<double> shares() const {
    std::vector<double> positive = options_.shares;
    std::erase(positive, 0.0);
    return positive;
  }

  double given_share() const { return shares()[0] / (shares()[0] + shares()[1]); }

  // The share at which both devices take equally long.
  double share_by_speed(const Names& names) const {
    if (names[0] == names[1]) return 0.5;
    const double first = machine_.speed(names[0]);
    const double second = machine_.speed(names[1]);
    if (std::max(first, second) <= kLikeSpeeds * std::min(first, second)) return 0.5;
    return first / (first + second);
  }

  Placement whole_on(const std::string& device) const { return {{{device, {0, layers_}}}}; }

  std::vector<int> cuts() const { return model_.shape.pipeline_cuts(); }

  // The bytes of weights that one token reads in the layers before `cut`.
  double work_before(int cut) const {
    double work = 0;
    for (const WeightSizes::Layer& layer : std::span(model_.weights.layers).first(cut))
      work += static_cast<double>(layer.read_bytes + layer.expert_bytes * layer.experts.top_k);
    return work;
  }

  Splits by_layers(const Names& names, double first_share) const {
    std::vector<int> valid = cuts();
    if (valid.empty())
      throw std::runtime_error("this model's layers cannot be split between two devices");
    const double all = work_before(layers_);
    auto best = std::ranges::min_element(valid, {}, [&](int cut) {
      if (options_.gpu_layers && layers_on_cpu())  // At most -ngl layers, if possible.
        return cut <= *options_.gpu_layers ? -cut : static_cast<double>(cut);
      if (has_shares()) return std::abs(cut - first_share * layers_);
      const double done = work_before(cut) / all;
      return std::max(done / first_share, (1 - done) / (1 - first_share));
    });
    if (layers_on_cpu() || has_shares()) {
      valid = std::vector<int>(1, *best);
      best = valid.begin();
    }
    return {static_cast<int>(valid.size()), static_cast<int>(best - valid.begin()),
            [names, valid, layers = layers_](int index) {
              const int cut = valid[index];
              return Placement{{{names[0], {0, cut}}, {names[1], {cut, layers}}}};
            }};
  }

  // Three or more stages: by -ts, or else by speed if that fits, or else by free memory.
  std::optional<Placement> pipeline_over(const Names& names, Context context) {
    const auto tries =
        has_shares() ? std::vector(1, shares())
                     : std::vector{each(names, machine_.speed), each(names, machine_.free_memory)};
    for (const std::vector<double>& parts : tries)
      if (Placement placement = pipeline(names, parts); fits(placement, context)) return placement;
    return std::nullopt;
  }

  // Splits the layers in proportion to `parts`. With too few cuts(), the last devices are left out.
  Placement pipeline(const Names& names, std::span<const double> parts) const {
    const std::vector<int> valid = cuts();
    const size_t stages = std::min(names.size(), valid.size() + 1);
    const double total = std::reduce(parts.begin(), parts.begin() + stages);
    Placement placement;
    auto next = valid.begin();
    int first = 0;
    double end = 0;
    for (size_t i = 0; i + 1 < stages; ++i) {
      end += layers_ * parts[i] / total;
      const auto cut = std::ranges::min_element(next, valid.end() - (stages - 2 - i), {},
                                                [end](int at) { return std::abs(at - end); });
      placement.rows.push_back({names[i], {std::exchange(first, *cut), *cut}});
      next = cut + 1;
    }
    placement.rows.push_back({names[stages - 1], {first, layers_}});
    return placement;
  }

  struct RankedExpert {
    double load = 0;  // Its share of the tokens routed in its layer.
    int rank = 0;     // Within its layer.
    int layer = 0;
    int index = 0;
  };

  // The most used experts first. Ties are interleaved across layers.
  std::vector<RankedExpert> ranked_experts() const {
    std::vector<RankedExpert> all;
    for (int layer = 0; layer < layers_; ++layer) {
      std::vector<float> counts(model_.weights.layers[layer].experts.count, 1);
      if (layer < std::ssize(counts_) && !counts_[layer].empty()) counts = counts_[layer];
      const double total = std::reduce(counts.begin(), counts.end(), 0.0);
      std::vector<int> order(counts.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater{}, [&](int index) { return counts[index]; });
      for (int rank = 0; rank < std::ssize(order); ++rank)
        all.push_back({counts[order[rank]] / total, rank, layer, order[rank]});
    }
    std::ranges::sort(all, {},
                      [](const RankedExpert& e) { return std::tuple(-e.load, e.rank, e.layer); });
    return all;
  }

  Placement with_remote(const Names& names, std::span<const RankedExpert> remote) const {
    Placement placement{{{names[0], {0, layers_}}, {names[1], {layers_, layers_}}}};
    for (const WeightSizes::Layer& layer : model_.weights.layers)
      placement.remote.emplace_back(layer.experts.count, false);
    for (const RankedExpert& expert : remote) placement.remote[expert.layer][expert.index] = true;
    return placement;
  }

  // With -ts, the share is of the number of experts. Otherwise it is of their load.
  Splits by_experts(const Names& names, double first_share) const {
    const std::vector<RankedExpert> ranked = ranked_experts();
    const auto count = static_cast<int>(ranked.size());
    const auto weight = [&](const RankedExpert& expert) { return has_shares() ? 1 : expert.load; };
    double wanted = 0;
    for (const RankedExpert& expert : ranked) wanted += first_share * weight(expert);
    int kept = 0;
    for (; kept + 1 < count && wanted > weight(ranked[kept]) / 2; ++kept)
      wanted -= weight(ranked[kept]);
    const int least = has_shares() ? kept : 0;
    return {has_shares() ? 1 : count, kept - least, [this, names, ranked, least](int index) {
              return with_remote(names, std::span(ranked).subspan(least + index));
            }};
  }

  Splits cpu_experts(const Names& names) const {
    std::vector<RankedExpert> remote = ranked_experts();
    std::erase_if(remote, [&](const auto& e) { return !options_.experts_on_host(e.layer); });
    return {1, 0, [this, names, remote](int) { return with_remote(names, remote); }};
  }

  // The split that fits and is nearest to the best.
  std::optional<Placement> search(const Splits& splits, Context context) {
    const auto lacks = [&](int index, bool first) {
      const std::vector<size_t> bytes = missing(splits.make(index), context);
      return (first ? bytes.front() : bytes.back()) > 0;
    };
    const auto indices = std::views::iota(0, splits.count);
    const auto count_while = [&](const auto& holds) {
      return static_cast<int>(std::ranges::partition_point(indices, holds) - indices.begin());
    };
    const int least = count_while([&](int index) { return lacks(index, false); });
    const int most = count_while([&](int index) { return !lacks(index, true); }) - 1;
    // If none fits, one of those on either side of the first device's limit is the nearest.
    for (const int index :
         {least <= most ? std::clamp(splits.best, least, most) : most, most + 1}) {
      Placement placement = splits.make(std::clamp(index, 0, splits.count - 1));
      if (fits(placement, context)) return placement;
    }
    return std::nullopt;
  }

  std::vector<MemoryBudget> budgets(const Placement& placement, const RunnerLimits& limits) const {
    std::vector<size_t> free(placement.rows.size());
    std::ranges::transform(placement.rows, free.begin(), machine_.free_memory,
                           &Placement::Row::device);
    return model_.budgets(placement, limits, free);
  }

  std::vector<size_t> missing(const Placement& placement, Context context) const {
    RunnerOptions options = options_;
    if (context && options.pool_tokens == 0)
      options.pool_tokens = std::min(model_.shape.context, *context);
    const RunnerLimits limits = wanted_limits(model_.shape, options, placement);
    std::vector<MemoryBudget> memory = budgets(placement, limits);
    for (MemoryBudget& own : memory)
      if (context)
        own.working += std::max(own.weights / kMarginShare, own.gpu ? options.spared_vram() : 0);
    return missing_bytes(limits, model_.shape, options, memory);
  }

  bool fits(const Placement& placement, Context context) {
    const std::vector<size_t> bytes = missing(placement, context);
    const size_t total = std::reduce(bytes.begin(), bytes.end());
    if (!context && (nearest_.rows.empty() || total < least_missing_)) {
      nearest_ = placement;
      least_missing_ = total;
    }
    return total == 0;
  }

  [[noreturn]] void refuse_model() const {
    const RunnerLimits limits = wanted_limits(model_.shape, options_, nearest_);
    const std::vector<MemoryBudget> memory = budgets(nearest_, limits);
    std::string message = describe_shortage(limits, model_.shape, options_, memory);
    if (layers_on_cpu() || experts_on_cpu() || has_shares())
      message += "; or leave out -ts, -ngl and --n-cpu-moe, and let tessera choose the shares";
    else if (std::ranges::all_of(memory, &MemoryBudget::gpu))
      message += "; or leave out --device, -sm, -ngl and --fit off, and let the CPU take a part";
    throw std::runtime_error(message);
  }

  const Footprint& model_;
  const RunnerOptions& options_;
  const Machine& machine_;
  const RoutingCounts& counts_;
  int layers_;
  bool has_experts_;
  Placement nearest_;  // Of the placements that did not fit, the one that lacked least.
  size_t least_missing_ = 0;
};

}  // namespace

Placement plan_placement(const Footprint& model, const RunnerOptions& options,
                         const Machine& machine, const RoutingCounts& counts) {
  return Planner(model, options, machine, counts).plan();
}

void put_main_gpu_first(std::vector<std::string>& devices, const RunnerOptions& options) {
  if (options.main_gpu == 0 || !options.shares.empty()) return;
  if (options.main_gpu >= std::ssize(devices) || !is_gpu(devices[options.main_gpu]))
    throw FlagError(fmt::format("-mg {} names no GPU of {}; they count from 0", options.main_gpu,
                                fmt::join(devices, ", ")));
  const auto main = devices.begin() + options.main_gpu;
  std::rotate(devices.begin(), main, main + 1);
}

std::vector<std::string> describe_placement(const Footprint& model, const Placement& placement) {
  int experts = 0;
  int remote = 0;
  for (int layer = 0; layer < model.shape.layer_count(); ++layer) {
    experts += model.weights.layers[layer].experts.count;
    remote += placement.remote_experts(layer);
  }
  std::vector<std::string> lines;
  for (int row = 0; row < std::ssize(placement.rows); ++row) {
    const auto& [device, layers] = placement.rows[row];
    std::vector<std::string> parts;
    if (placement.splits_tensors())
      parts.push_back(
          fmt::format("{:.0f}% of every layer",
                      100 * placement.shares[row] /
                          std::reduce(placement.shares.begin(), placement.shares.end())));
    else if (layers.count() > 0)
      parts.push_back(fmt::format("layers {} to {}", layers.first, layers.end - 1));
    if (placement.splits_experts())
      parts.push_back(
          fmt::format("{} of {} experts", row == 0 ? experts - remote : remote, experts));
    lines.push_back(fmt::format("{} has {}: {} of weights", device, fmt::join(parts, " and "),
                                format_bytes(model.weights_on(placement, row))));
  }
  if (!placement.offloaded.empty()) lines.push_back(describe_offloaded(model, placement.offloaded));
  return lines;
}

std::vector<std::string> split_list(const std::string& list) {
  std::vector<std::string> items;
  for (const auto item : std::views::split(list, ',')) items.emplace_back(item.begin(), item.end());
  return items;
}

}  // namespace tessera
