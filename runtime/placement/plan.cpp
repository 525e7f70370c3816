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

// If it can, a split leaves this share of its weights' size to other programs.
constexpr size_t kMarginShare = 16;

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

  // GPUs alone come first, then one GPU with offloaded weights, and last the CPU as a device.
  Placement plan() {
    const std::vector<Names> lists = candidates();
    if (may_offload()) {
      for (const Names& names : lists) {
        if (!is_gpu(names.back())) continue;
        if (names.size() == 1 && !fits_with_ease(model_, options_, machine_, names[0])) continue;
        if (const std::optional<Placement> found = plan_over(names)) return *found;
      }
      if (const auto found = plan_offload(model_, options_, machine_, lists.front().front()))
        return *found;
    }
    for (const Names& names : lists)
      if (const std::optional<Placement> found = plan_over(names)) return *found;
    refuse_model();
  }

 private:
  std::optional<Placement> plan_over(const Names& names) {
    if (names.size() == 1)
      return fits(whole_on(names[0]), false) ? std::optional(whole_on(names[0])) : std::nullopt;
    if (names.size() > 2) return pipeline_over(names);
    const std::vector<Splits> kinds = splits_over(names);
    for (const bool with_margin : {true, false})
      for (const Splits& splits : kinds)
        if (std::optional<Placement> found = search(splits, with_margin)) return found;
    return std::nullopt;
  }

  // Whoever names several devices, or a way to split, wants each device to compute its part.
  bool may_offload() const {
    const Names named = split_list(options_.device);
    const bool chooses =
        !options_.gpu_layers && options_.fit && options_.split != SplitMode::kExpert;
    return named.size() <= 1 && is_gpu(named.empty() ? machine_.devices.front() : named.front()) &&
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
    check_options();
    Names names = split_list(options_.device);
    const bool named = !names.empty();
    if (!named) names = machine_.devices;
    const std::string first = names.front();
    if (layers_on_cpu() || experts_on_cpu()) {
      if (named && names.size() > 1 && is_gpu(names[1]))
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
    if (has_shares()) {
      Names sharing;
      for (size_t i = 0; i < options_.shares.size(); ++i) {
        if (options_.shares[i] == 0) continue;
        if (i >= names.size())
          throw FlagError(fmt::format(
              "-ts gives {} shares, but the only {} {}; see --device", options_.shares.size(),
              names.size() == 1 ? "device is" : "devices are", fmt::join(names, ", ")));
        sharing.push_back(names[i]);
      }
      if (!named || names.size() <= options_.shares.size()) return {sharing};
      throw FlagError("-ts needs a share for each device of --device");
    }
    if (named) return {names};

    std::vector<Names> lists = {{first}};
    for (const bool with_first : {false, true})
      for (const std::string& name : names | std::views::drop(1))
        if (with_first || is_gpu(name))
          lists.push_back(with_first ? Names{first, name} : Names{name});
    return lists;
  }

  void check_options() const {
    const auto forbid = [](bool condition, const char* message) {
      if (condition) throw FlagError(message);
    };
    const SplitMode mode = options_.split;
    const size_t devices =
        options_.shares.empty() ? split_list(options_.device).size() : shares().size();
    forbid(devices > 2 && (mode == SplitMode::kExpert || layers_on_cpu() || experts_on_cpu()),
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

  // The layers at which a later stage may begin: no layer reads a KV cache on another device, and
  // the early exit is in the last stage.
  std::vector<int> cuts() const {
    std::vector<int> valid;
    int earliest_read = layers_;
    for (int cut = layers_ - 1; cut > 0; --cut) {
      earliest_read = std::min(earliest_read, model_.shape.layers[cut].reads_layer.value_or(cut));
      if (earliest_read == cut && cut <= model_.shape.last_layer_with_state())
        valid.insert(valid.begin(), cut);
    }
    return valid;
  }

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
  std::optional<Placement> pipeline_over(const Names& names) {
    const auto each = [&](const auto& figure) {
      std::vector<double> figures(names.size());
      std::ranges::transform(names, figures.begin(), figure);
      return figures;
    };
    const auto tries = has_shares() ? std::vector(1, shares())
                                    : std::vector{each(machine_.speed), each(machine_.free_memory)};
    for (const bool with_margin : {true, false})
      for (const std::vector<double>& parts : tries)
        if (Placement placement = pipeline(names, parts); fits(placement, with_margin))
          return placement;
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
  std::optional<Placement> search(const Splits& splits, bool with_margin) {
    const auto lacks = [&](int index, bool first) {
      const std::vector<size_t> bytes = missing(splits.make(index), with_margin);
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
      if (fits(placement, with_margin)) return placement;
    }
    return std::nullopt;
  }

  std::vector<MemoryBudget> budgets(const Placement& placement, const RunnerLimits& limits) const {
    std::vector<size_t> free(placement.rows.size());
    std::ranges::transform(placement.rows, free.begin(), machine_.free_memory,
                           &Placement::Row::device);
    return model_.budgets(placement, limits, free);
  }

  std::vector<size_t> missing(const Placement& placement, bool with_margin) const {
    RunnerOptions options = options_;
    if (with_margin && options.pool_tokens == 0)
      options.pool_tokens = std::min(model_.shape.context, kAmplePoolTokens);
    const RunnerLimits limits = wanted_limits(model_.shape, options, placement);
    std::vector<MemoryBudget> memory = budgets(placement, limits);
    for (MemoryBudget& own : memory) own.working += with_margin ? own.weights / kMarginShare : 0;
    return missing_bytes(limits, model_.shape, options, memory);
  }

  bool fits(const Placement& placement, bool with_margin) {
    const std::vector<size_t> bytes = missing(placement, with_margin);
    const size_t total = std::reduce(bytes.begin(), bytes.end());
    if (!with_margin && (nearest_.rows.empty() || total < least_missing_)) {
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
    if (layers.count() > 0)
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
