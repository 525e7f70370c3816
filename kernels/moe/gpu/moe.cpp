// MoE on a GPU: chooses between pairwise GEMVs and grouped GEMMs, and owns the memory between their
// kernels.
#include "kernels/moe/gpu/moe.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/moe/expert_subset.h"
#include "kernels/moe/gpu/expert_kernels.h"
#include "kernels/quant/gpu/segments.h"

namespace tessera::gpu {
namespace {

// Up to this many pairs for each expert, small expert tiles are faster than large ones.
constexpr int kSmallTileLoad = 48;

template <class T>
T* as(const Buffer& buffer) {
  return static_cast<T*>(buffer.get());
}

class GpuMoe {
 public:
  explicit GpuMoe(GpuDevice& device) : device_(device) {}

  std::unique_ptr<Experts> load(std::span<const HostExpert> experts, int top_k,
                                Activation activation) {
    const ExpertShape shape = shape_of(experts, top_k);
    const auto all = [&](HostMatrix HostExpert::* part) {
      std::vector<HostMatrix> parts;
      for (const HostExpert& expert : experts)
        if (is_held(expert)) parts.push_back(expert.*part);
      return parts;
    };
    const auto gates = all(&HostExpert::gate);
    const auto ups = all(&HostExpert::up);
    auto loaded = std::make_unique<GpuExperts>(shape);
    largest_ = covering(largest_, shape);
    loaded->held = static_cast<int>(gates.size());
    if (loaded->held == 0) return loaded;
    if (loaded->held < shape.count) loaded->numbering = load_numbering(experts);
    if (gates.front().type == ups.front().type) {
      loaded->gate_up = {load_segment(*loaded, gates, ups)};
    } else {
      loaded->gate_up = {load_segment(*loaded, gates, {}), load_segment(*loaded, ups, {})};
      loaded->gate_up.back().first_row = shape.intermediate_size;
    }
    loaded->down = load_segment(*loaded, all(&HostExpert::down), {});
    load_form(*loaded, experts);
    // Without a gate, each row multiplies itself.
    const std::vector<Segment> factors =
        loaded->form.gated ? loaded->gate_up : std::vector(2, loaded->gate_up.front());
    loaded->gain = gain_of(device_, device_.stream(), factors, loaded->held);
    loaded->activation = activation;
    widest_result_ = std::max({widest_result_, shape.hidden_size,
                               loaded->fuses_activation() ? 0 : 2 * gates.front().rows});
    return loaded;
  }

  void reserve(int rows) {
    if (largest_.count == 0) return;
    const int pairs = rows * largest_.top_k;
    const size_t word_for_each = sizeof(float) * pairs;
    for (Buffer* array : {&chosen_, &weights_, &places_, &sources_, &row_scales_})
      *array = device_.allocate(word_for_each);
    logits_ = device_.allocate(sizeof(float) * rows * largest_.count);
    expert_tiles_ = device_.allocate(
        sizeof(ExpertTile) * max_expert_tiles(pairs, largest_.count, kPortable.small_tile_tokens));
    hidden_ = device_.allocate(HalfRows::bytes(pairs, largest_.intermediate_size));
    results_ = device_.allocate(word_for_each * widest_result_);
  }

  void run(const MoeRouteOp& op) {
    const auto& [x, router, out] = op;
    device_.stream().note("experts/route");
    choose_experts(device_.stream(), score(x, router, out));
  }

  void run(const MoeExpertsOp& op) {
    const auto& [x, experts, given, out, write, cached] = op;
    Routes routes = given;
    if (const Buffer& numbering = static_cast<const GpuExperts&>(experts).numbering) {
      // Gathering copies words, whatever they mean.
      device_.run(GatherRowsOp{{as<float>(numbering), experts.shape().count, 1},
                               routes.experts,
                               {as<float>(chosen_), routes.rows * routes.top_k, 1}});
      routes.experts = as<int32_t>(chosen_);
    }
    run_experts(ready(x), experts, {routes}, out, write, cached);
  }

  void run(const MoeOp& op) {
    if (static_cast<const GpuExperts&>(op.experts).numbering)
      return run(
          MoeExpertsOp{{.workspace = op.x.workspace}, op.experts, route(op), op.out, op.write});
    run_experts(op.x.workspace, op.experts, score(op), op.out, op.write);
  }

  Routes route(const MoeOp& op) {
    const Routing routing = score(op);
    choose_experts(device_.stream(), routing);
    return routing.routes;
  }

 private:
  static constexpr ExpertKernels kPortable{};

  const ExpertKernels& kernels() const {
    return device_.kernels().experts != nullptr ? *device_.kernels().experts : kPortable;
  }

  Buffer load_numbering(std::span<const HostExpert> experts) {
    std::vector<int32_t> numbers(experts.size());
    int32_t next = 0;
    for (size_t i = 0; i < experts.size(); ++i)
      numbers[i] = is_held(experts[i]) ? next++ : kNoExpert;
    Buffer loaded = device_.allocate(sizeof(int32_t) * numbers.size());
    device_.upload(loaded.get(), numbers.data(), sizeof(int32_t) * numbers.size());
    return loaded;
  }

  void load_form(GpuExperts& owner, std::span<const HostExpert> experts) {
    const size_t each = owner.shape().biases_each();
    owner.form = {.biases_each = static_cast<int>(each),
                  .intermediate_size = owner.shape().intermediate_size,
                  .gated = experts.front().is_gated()};
    if (experts.front().biases == nullptr) return;
    std::vector<float> biases;
    for (const HostExpert& expert : experts)
      if (is_held(expert)) biases.insert(biases.end(), expert.biases, expert.biases + each);
    owner.biases = device_.allocate(sizeof(float) * biases.size());
    device_.upload(owner.biases.get(), biases.data(), sizeof(float) * biases.size());
    owner.form.biases = as<float>(owner.biases);
  }

  Segment load_segment(GpuExperts& owner, std::span<const HostMatrix> evens,
                       std::span<const HostMatrix> odds) {
    const ExpertShape& shape = owner.shape();
    HostMatrix one = evens.front();
    if (!odds.empty()) one.rows *= 2;
    Segment segment = new_segment(device_, one, owner.held, owner.storage.emplace_back());
    fill(device_, device_.stream(), evens, odds, segment);
    const int cols = std::max(shape.hidden_size, shape.top_k * round_up(shape.intermediate_size,
                                                                        16 * ByteRows::kMeansRun));
    for (const auto parts : {evens, odds}) device_.note_loaded(parts, cols);
    return segment;
  }

  Activations ready(const Normed& x) {
    if (x.x.data != nullptr) device_.run(RmsNormOp{x});
    return x.workspace;
  }

  // Also normalises `for_experts`.
  Routing score(const Normed& x, const Router& router, Routes routes,
                const Normed& for_experts = {}) {
    const Tensor logits{as<float>(logits_), routes.rows, router.matrix->rows()};
    const std::span segments = own(*router.matrix).segments();
    Stream& stream = device_.stream();
    if (stream.decodes() && segments.size() == 1 && segments.front().layout == Layout::kF16) {
      score_rows(stream, x, HalfRows::of(x.workspace), segments.front(), logits, for_experts);
    } else {
      device_.run(GemmOp{ready(x), *router.matrix, logits});
      if (for_experts.workspace.data != x.workspace.data) ready(for_experts);
    }
    return {routes, logits.data, logits.cols, router};
  }

  Routing score(const MoeOp& op) {
    const Routes routes{as<int32_t>(chosen_), as<float>(weights_), op.out.rows,
                        op.experts.shape().top_k};
    return score(op.for_router, op.router, routes, op.x);
  }

  void run_experts(Activations x, const Experts& experts, const Routing& routing, Tensor out,
                   Write write, const int32_t* cached = nullptr) {
    const auto& own = static_cast<const GpuExperts&>(experts);
    ExpertForm form = own.form;
    form.cached = cached;
    const int pairs = out.rows * routing.routes.top_k;
    const Output hidden{
        .mode = Output::Mode::kGated,
        .gated = HalfRows::of({hidden_.get(), pairs, own.shape().intermediate_size}),
        .gain = own.gain,
        .activation = own.activation};
    const HalfRows input = HalfRows::of(x);
    if (!is_pairwise(own, routing.routes) ||
        !try_pairwise(input, own, form, routing, hidden, out, write))
      run_grouped(input, own, form, routing, hidden, out, write);
    if (form.biases != nullptr) add_down_biases(device_.stream(), form, routing.routes, out);
  }

  bool groups_decode() const {
    return device_.stream().decodes() && kernels().split_tiles != nullptr;
  }

  int split_tiles(const GpuExperts& experts) const {
    if (!groups_decode()) return 0;
    const ExpertShape& shape = experts.shape();
    return kernels().split_tiles(device_.stream(), experts.gate_up.front(),
                                 shape.top_k * 2 * shape.intermediate_size / kTileRows);
  }

  // The rows may choose only between kernels that give the same bits.
  bool is_pairwise(const GpuExperts& experts, Routes routes) const {
    const ExpertShape& shape = experts.shape();
    if (!device_.stream().decodes() || 2 * shape.hidden_size > kPairwiseRowBytes) return false;
    if (!groups_decode()) return experts.interleaved();
    // With more pairs than this for each expert, too many weights would be read twice.
    constexpr float kMaxLoad = 0.5F;
    return routes.top_k <= kPairwiseSlots &&
           (routes.rows == 1 || routes.rows * routes.top_k <= kMaxLoad * shape.count);
  }

  bool try_pairwise(const HalfRows& x, const GpuExperts& experts, const ExpertForm& form,
                    const Routing& routing, const Output& hidden, Tensor out, Write write) {
    const auto mode = write == Write::kAdd ? Output::Mode::kAdd : Output::Mode::kStore;
    return kernels().pairwise(device_.stream(),
                              {.routing = routing,
                               .x = x,
                               .gate_up = experts.gate_up.front(),
                               .down = experts.down,
                               .hidden = hidden,
                               .out = {mode, out.data, out.cols},
                               .form = form,
                               .up = experts.interleaved() ? Segment{} : experts.gate_up.back(),
                               .split_tiles = split_tiles(experts)});
  }

  void run_grouped(const HalfRows& x, const GpuExperts& experts, const ExpertForm& form,
                   const Routing& routing, const Output& hidden, Tensor out, Write write) {
    Stream& stream = device_.stream();
    stream.note("experts/grouped");
    const ExpertShape& shape = experts.shape();
    const int pairs = hidden.gated.rows;
    const int gemv_tokens = groups_decode() && kernels().grouped_gemv != nullptr
                                ? kernels().gemv_tile_tokens(stream, shape, pairs)
                                : 0;
    const auto grouped = gemv_tokens > 0 ? kernels().grouped_gemv : kernels().grouped;
    const int tokens = gemv_tokens > 0                         ? gemv_tokens
                       : groups_decode()                       ? kSmallTileTokens
                       : pairs <= kSmallTileLoad * shape.count ? kernels().small_tile_tokens
                                                               : kernels().large_tile_tokens;
    const SortedPairs sorted{as<ExpertTile>(expert_tiles_),
                             max_expert_tiles(pairs, shape.count, tokens),
                             tokens,
                             as<int32_t>(places_),
                             as<int32_t>(sources_),
                             as<float>(row_scales_)};
    sort_pairs(stream, routing, x.row_scales, sorted);

    const auto multiply = [&](const HalfRows& input, const int32_t* sources, float* row_scales,
                              std::vector<Segment> w, const Output& to, int split) {
      for (Segment& segment : w) segment.precise = groups_decode();
      grouped(stream, {input, w, to},
              {sorted.expert_tiles, sorted.expert_tile_count, tokens, sources, row_scales, split});
    };
    auto* results = as<float>(results_);
    if (experts.fuses_activation()) {
      multiply(x, sorted.sources, sorted.row_scales, experts.gate_up, hidden, split_tiles(experts));
    } else {
      const Tensor both{results, pairs, (form.gated ? 2 : 1) * shape.intermediate_size};
      multiply(x, sorted.sources, sorted.row_scales, experts.gate_up,
               {.data = both.data, .stride = both.cols}, split_tiles(experts));
      if (form.is_usual())
        finish_gate_then_up(stream, {.row_scales = sorted.row_scales, .rows = pairs}, both, hidden);
      else
        finish_hidden(stream, form, routing.routes,
                      {both, experts.interleaved(), sorted.places, sorted.row_scales}, hidden);
    }
    multiply(hidden.gated, nullptr, hidden.gated.row_scales, {experts.down},
             {.data = results, .stride = shape.hidden_size}, 0);
    add_up_pairs(stream, results, sorted.places, routing.routes, out, write);
  }

  GpuDevice& device_;
  ExpertShape largest_;
  int widest_result_ = 0;
  Buffer logits_, chosen_, weights_;
  Buffer expert_tiles_, places_, sources_, row_scales_;
  Buffer hidden_, results_;
};

}  // namespace

size_t GpuExperts::expert_bytes() const {
  size_t total = 0;
  for (const Segment& segment : segments()) total += segment.bytes();
  return total;
}

std::vector<Segment> GpuExperts::segments() const {
  std::vector<Segment> all = gate_up;
  all.push_back(down);
  return all;
}

std::unique_ptr<GpuExperts> GpuExperts::relocated(uint8_t* to, int count) const {
  auto moved = std::make_unique<GpuExperts>(*this);
  moved->held = count;
  moved->storage.clear();
  for (Segment& segment : moved->gate_up)
    segment.data = std::exchange(to, to + count * segment.bytes());
  moved->down.data = to;
  return moved;
}

Routes route_moe(GpuDevice& device, const MoeOp& op) { return device.state<GpuMoe>().route(op); }

std::unique_ptr<Experts> load_experts(GpuDevice& device, std::span<const HostExpert> experts,
                                      int top_k, Activation activation) {
  return device.state<GpuMoe>().load(experts, top_k, activation);
}

void reserve_moe(GpuDevice& device, int rows) { device.state<GpuMoe>().reserve(rows); }

template <>
void execute(GpuDevice& device, const MoeRouteOp& op) {
  device.state<GpuMoe>().run(op);
}

template <>
void execute(GpuDevice& device, const MoeExpertsOp& op) {
  device.state<GpuMoe>().run(op);
}

template <>
void execute(GpuDevice& device, const MoeOp& op) {
  device.state<GpuMoe>().run(op);
}

}  // namespace tessera::gpu
