// MoE on the CPU, a few experts at a time: they gather their rows, run two grouped GEMMs and add to
// the result.
#include "kernels/moe/cpu/moe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/moe/expert_subset.h"

namespace tessera::cpu {
namespace {

struct Expert {
  std::unique_ptr<Matrix> gate_up, down;  // Null if it is on another device.
  std::vector<float> biases;
};

struct CpuExperts final : Experts {
  using Experts::Experts;

  size_t bytes() const override {
    size_t total = 0;
    for (const Expert& expert : each)
      if (expert.down)
        total +=
            expert.gate_up->bytes() + expert.down->bytes() + std::span(expert.biases).size_bytes();
    return total;
  }

  std::vector<Expert> each;
  // With biases or without a gate, `gate_up` only stacks its parts.
  bool biased = false;
  bool gated = true;
  bool fuses_activation() const { return gated && !biased; }
  float limit = 0;
};

void to_scores(ExpertScore score, std::span<float> logits) {
  if (score == ExpertScore::kSqrtSoftplus) {
    for (float& x : logits) x = std::sqrt(std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))));
    return;
  }
  if (score == ExpertScore::kSigmoid) {
    for (float& x : logits) x = 1 / (1 + std::exp(-x));
    return;
  }
  const float largest = std::ranges::max(logits);
  float total = 0;
  for (float& x : logits) total += x = std::exp(x - largest);
  for (float& x : logits) x /= total;
}

void choose_best(std::span<const float> scores, const float* bias, std::span<int32_t> chosen) {
  std::array<std::pair<float, int32_t>, kMaxExperts> ranks;
  for (size_t e = 0; e < scores.size(); ++e) {
    const float key = scores[e] + (bias != nullptr ? bias[e] : 0);
    ranks[e] = {std::isnan(key) ? -INFINITY : -key, static_cast<int32_t>(e)};
  }
  std::partial_sort(ranks.begin(), ranks.begin() + chosen.size(), ranks.begin() + scores.size());
  for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = ranks[i].second;
}

void route_row(const Router& router, std::span<float> scores, int row, Routes out) {
  const size_t top_k = out.top_k;
  const std::span chosen(out.experts + row * top_k, top_k);
  if (router.logit_bias != nullptr)
    std::transform(scores.begin(), scores.end(), router.logit_bias, scores.begin(), std::plus());
  to_scores(router.score, scores);
  if (router.table != nullptr) {
    const Token token = router.tokens[row];
    std::copy_n(router.table + (token < 0 ? router.chosen[~token] : token) * top_k, top_k,
                chosen.begin());
  } else {
    choose_best(scores, router.bias, chosen);
  }
  float total = kMinScoreSum;
  for (const int32_t e : chosen) total += scores[e];
  const float scale = router.renormalise ? router.scale / total : router.scale;
  std::ranges::transform(chosen, out.weights + row * top_k, [&](int32_t e) {
    return scale * scores[e] * (router.expert_scales != nullptr ? router.expert_scales[e] : 1);
  });
}

// `both` and `biases` have the gate's columns and then up's.
void activate_biased(const float* both, const float* biases, float limit, std::span<float> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    const float gate = std::min(both[i] + biases[i], limit);
    const float up = std::clamp(both[out.size() + i] + biases[out.size() + i], -limit, limit);
    out[i] = gate / (1 + std::exp(-kBiasedSlope * gate)) * (up + 1);
  }
}

class CpuMoe {
 public:
  explicit CpuMoe(CpuDevice& device) : device_(device), context_(device.context()) {}

  std::unique_ptr<Experts> load(std::span<const HostExpert> experts, int top_k,
                                Activation activation) {
    auto loaded = std::make_unique<CpuExperts>(shape_of(experts, top_k));
    loaded->biased = experts.front().biases != nullptr;
    loaded->gated = experts.front().is_gated();
    loaded->limit = activation.limit;
    has_biases_ |= loaded->biased;
    for (const HostExpert& expert : experts) {
      Expert& own = loaded->each.emplace_back();
      if (!is_held(expert)) continue;
      own.gate_up = loaded->fuses_activation()
                        ? device_.load_gated(expert.gate, expert.up, activation)
                        : device_.load_matrix(std::array{expert.gate, expert.up});
      own.down = device_.load_matrix({&expert.down, 1});
      if (loaded->biased)
        own.biases.assign(expert.biases, expert.biases + loaded->shape().biases_each());
    }
    largest_ = covering(largest_, loaded->shape());
    return loaded;
  }

  void reserve(int rows) {
    const size_t count = rows;
    logits_.resize(count * largest_.count);
    chosen_.resize(count * largest_.top_k);
    weights_.resize(chosen_.size());
    order_.reserve(chosen_.size());
    group_rows_ = std::max(rows, kMinGroupRows);
    gathered_.resize(group_rows_ * largest_.hidden_size);
    hidden_.resize(group_rows_ * largest_.intermediate_size);
    if (has_biases_) both_.resize(2 * hidden_.size());
  }

  void run(const MoeRouteOp& op) {
    const auto& [x, router, out] = op;
    context_.ran("experts/route");
    const Tensor logits{logits_.data(), out.rows, router.matrix->rows()};
    device_.run(GemmOp{ready(x), *router.matrix, logits});
    context_.pool.run(out.rows, [&](int row, int /*thread*/) {
      route_row(router, {row_of(logits, row), row_of(logits, row + 1)}, row, out);
    });
  }

  void run(const MoeExpertsOp& op) {
    const auto& [x, experts, routes, out, write, cached] = op;
    context_.ran("experts/in-turn");
    const Tensor input{static_cast<float*>(ready(x).data), routes.rows, out.cols};
    if (write == Write::kStore) std::fill(out.data, row_of(out, out.rows), 0.0F);
    const auto& own = static_cast<const CpuExperts&>(experts);
    for (std::span<const int32_t> rest = held_pairs(own, routes); !rest.empty();) {
      const size_t count = std::min(rest.size(), group_rows_);
      add_pairs(input, own, routes, rest.first(count), out);
      rest = rest.subspan(count);
    }
  }

  void run(const MoeOp& op) {
    const auto& [for_router, router, x, experts, out, write] = op;
    const Routes routes{chosen_.data(), weights_.data(), out.rows, experts.shape().top_k};
    run(MoeRouteOp{for_router, router, routes});
    run(MoeExpertsOp{
        x.workspace.data == for_router.workspace.data ? Normed{.workspace = x.workspace} : x,
        experts, routes, out, write});
  }

 private:
  static constexpr int kMinGroupRows = 256;

  Activations ready(const Normed& x) {
    if (x.x.data != nullptr) device_.run(RmsNormOp{x});
    return x.workspace;
  }

  // Pairs of a row and one of its experts that is held, as indices into the routes, by expert.
  std::span<const int32_t> held_pairs(const CpuExperts& experts, Routes routes) {
    order_.clear();
    for (int32_t pair = 0; pair < routes.rows * routes.top_k; ++pair)
      if (routes.experts[pair] != kNoExpert && experts.each[routes.experts[pair]].down)
        order_.push_back(pair);
    std::ranges::sort(order_, {},
                      [&](int32_t pair) { return std::pair(routes.experts[pair], pair); });
    return order_;
  }

  // Replaces each of `rows` by the result of its pair's expert.
  void run_experts(const CpuExperts& experts, Routes routes, std::span<const int32_t> pairs,
                   Tensor rows) {
    const Tensor hidden{hidden_.data(), rows.rows, experts.shape().intermediate_size};
    const Tensor gated = experts.biased ? Tensor{both_.data(), rows.rows, 2 * hidden.cols} : hidden;
    gates_.clear();
    downs_.clear();
    for (int first = 0, end = 0; first < rows.rows; first = end) {
      const int32_t index = routes.experts[pairs[first]];
      while (end < rows.rows && routes.experts[pairs[end]] == index) ++end;
      const auto of = [&](Tensor x) { return Tensor{row_of(x, first), end - first, x.cols}; };
      gates_.push_back({of(rows), &own(*experts.each[index].gate_up), of(gated)});
      downs_.push_back({of(hidden), &own(*experts.each[index].down), of(rows)});
    }
    device_.kernels().grouped_gemm(gates_,
                                   experts.fuses_activation() ? Epilogue::kGate : Epilogue::kStore);
    if (!experts.gated) device_.run(SquaredReluOp{hidden, {hidden.data, hidden.rows, hidden.cols}});
    if (experts.biased)
      context_.pool.run(rows.rows, [&](int row, int /*thread*/) {
        activate_biased(row_of(gated, row), experts.each[routes.experts[pairs[row]]].biases.data(),
                        experts.limit, {row_of(hidden, row), row_of(hidden, row + 1)});
      });
    device_.kernels().grouped_gemm(downs_, Epilogue::kStore);
  }

  void add_pairs(Tensor x, const CpuExperts& experts, Routes routes, std::span<const int32_t> pairs,
                 Tensor out) {
    const Tensor rows{gathered_.data(), static_cast<int>(pairs.size()), x.cols};
    in_columns(rows, [&](int i, int first, int end) {
      const float* from = row_of(x, pairs[i] / routes.top_k);
      std::copy(from + first, from + end, row_of(rows, i) + first);
    });
    run_experts(experts, routes, pairs, rows);
    in_columns(rows, [&](int i, int first, int end) {
      const float weight = routes.weights[pairs[i]];
      float* from = row_of(rows, i);
      if (experts.biased) {
        const float* bias = &experts.each[routes.experts[pairs[i]]].biases.back() + 1 - out.cols;
        std::transform(from + first, from + end, bias + first, from + first, std::plus());
      }
      float* to = row_of(out, pairs[i] / routes.top_k);
      for (int col = first; col < end; ++col) to[col] += weight * from[col];
    });
  }

  // Calls body(row, first column, end). Threads divide the columns, as two rows may share a token.
  template <class Body>
  void in_columns(Tensor x, const Body& body) {
    constexpr int kTaskFloats = 16384;
    const int width = 64 * ceil_div(kTaskFloats / 64, x.rows);
    context_.pool.run(ceil_div(x.cols, width), [&](int task, int /*thread*/) {
      for (int row = 0; row < x.rows; ++row)
        body(row, task * width, std::min(x.cols, (task + 1) * width));
    });
  }

  CpuDevice& device_;
  Context& context_;
  ExpertShape largest_;
  bool has_biases_ = false;
  std::vector<float> logits_, weights_, gathered_, hidden_, both_;
  std::vector<int32_t> chosen_, order_;
  size_t group_rows_ = 0;
  std::vector<GemmArgs> gates_, downs_;
};

}  // namespace

std::unique_ptr<Experts> load_experts(CpuDevice& device, std::span<const HostExpert> experts,
                                      int top_k, Activation activation) {
  return device.state<CpuMoe>().load(experts, top_k, activation);
}

void reserve_moe(CpuDevice& device, int rows) { device.state<CpuMoe>().reserve(rows); }

template <>
void execute(CpuDevice& device, const MoeRouteOp& op) {
  device.state<CpuMoe>().run(op);
}

template <>
void execute(CpuDevice& device, const MoeExpertsOp& op) {
  device.state<CpuMoe>().run(op);
}

template <>
void execute(CpuDevice& device, const MoeOp& op) {
  device.state<CpuMoe>().run(op);
}

}  // namespace tessera::cpu
