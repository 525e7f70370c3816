// MoE top-k routing, with one warp for a row: for the routing kernel, or ahead of other work.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/moe/gpu/expert_kernels.h"

namespace tessera::gpu {

class Chooser {
 public:
  GPU_INLINE Chooser(const Routing& routing, int row)
      : routing_(routing),
        router_(routing.router),
        row_(row),
        logits_(routing.logits + static_cast<size_t>(row) * routing.count) {}

  GPU_INLINE void route() { store(choose(routing_.routes.top_k)); }

  // Lane i gets the row's expert i, for i below `slots`.
  GPU_INLINE int choose(int slots) {
    return routing_.count <= 4 * kWarp   ? choose_among<4>(slots)
           : routing_.count <= 8 * kWarp ? choose_among<8>(slots)
                                         : choose_among<kMaxExperts / kWarp>(slots);
  }

  // Writes the routes, from what choose() gave for all slots.
  GPU_INLINE void store(int expert) const {
    const Routes& routes = routing_.routes;
    const bool has_expert = lane_id() < routes.top_k;
    float score[1] = {logits_[expert]};
    if (router_.logit_bias != nullptr) score[0] += router_.logit_bias[expert];
    to_scores(score);
    const float own = has_expert ? score[0] : 0;
    float weight = router_.scale * own;
    if (router_.expert_scales != nullptr) weight *= router_.expert_scales[expert];
    if (router_.renormalise) weight /= warp_reduce(own, Sum{}) + kMinScoreSum;
    if (!has_expert) return;
    routes.experts[row_ * routes.top_k + lane_id()] = expert;
    routes.weights[row_ * routes.top_k + lane_id()] = weight;
  }

 private:
  // Integers in the order of the floats, all above zero.
  GPU_INLINE static uint32_t rank_of(float value) {
    const auto bits = bits_as<uint32_t>(value);
    return max(bits ^ (bits >> 31 != 0 ? ~0U : 1U << 31), 1U);
  }
  GPU_INLINE static float value_of(uint32_t rank) {
    return bits_as<float>(rank ^ (rank >> 31 != 0 ? 1U << 31 : ~0U));
  }

  GPU_INLINE static uint32_t largest_in_warp(uint32_t value) {
#ifdef TESSERA_HIP
    return warp_reduce(value, [](uint32_t a, uint32_t b) { return max(a, b); });
#else
    return __reduce_max_sync(0xffffffff, value);
#endif
  }

  GPU_INLINE bool is_softmax() const { return router_.score == ExpertScore::kSoftmax; }

  template <int kEach>
  GPU_INLINE void to_scores(float (&logits)[kEach]) const {
    if (is_softmax()) {
#pragma unroll
      for (float& x : logits) x = __expf(x - shift_) * share_;
    } else if (router_.score == ExpertScore::kSigmoid) {
#pragma unroll
      for (float& x : logits) x = __fdividef(1, 1 + __expf(-x));
    } else {
#pragma unroll
      for (float& x : logits) x = root_of_softplus(x);
    }
  }

  GPU_INLINE static float root_of_softplus(float logit) {
    const float softplus = fmaxf(logit, 0) + log_of_one_plus(__expf(-fabsf(logit)));
    return softplus * rsqrtf(fmaxf(softplus, 0x1p-126F));
  }

  // log1p(x) for x from 0 to 1, as 2 atanh(x / (2 + x)). The library's has branches, which would
  // make a lane's scores wait for each other.
  GPU_INLINE static float log_of_one_plus(float x) {
    const float z = __fdividef(x, 2 + x);
    float series = 0;
#pragma unroll
    for (int n = 13; n > 0; n -= 2) series = fmaf(series, z * z, 2.0F / n);
    return series * z;
  }

  template <int kEach>
  GPU_INLINE void prepare_softmax(const float (&logits)[kEach]) {
    float largest = logits[0];
#pragma unroll
    for (const float logit : logits) largest = fmaxf(largest, logit);
    shift_ = value_of(largest_in_warp(rank_of(largest)));
    if (router_.renormalise && router_.bias == nullptr) return;  // The sum would cancel.
    float total = 0;
#pragma unroll
    for (const float logit : logits) total += __expf(logit - shift_);
    share_ = 1 / warp_reduce(total, Sum{});
  }

  GPU_INLINE int look_up() const {
    const Token given = router_.tokens[row_];
    const size_t token = given < 0 ? router_.chosen[~given] : given;
    return router_.table[token * routing_.routes.top_k + min(lane_id(), routing_.routes.top_k - 1)];
  }

  // A lane has the experts lane, lane + 32 and so on.
  template <int kEach>
  GPU_INLINE int choose_among(int slots) {
    const auto expert = [](int i) { return i * kWarp + lane_id(); };
    const auto read = [&](const float* values, int i) {
      return values[min(expert(i), routing_.count - 1)];
    };
    float keys[kEach];
    float biases[kEach] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = read(logits_, i);
    if (router_.logit_bias != nullptr) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) keys[i] += read(router_.logit_bias, i);
    }
    if (router_.bias != nullptr) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) biases[i] = read(router_.bias, i);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = expert(i) < routing_.count ? keys[i] : -INFINITY;
    if (is_softmax()) prepare_softmax(keys);
    if (router_.table != nullptr) return look_up();

    to_scores(keys);
    uint32_t ranks[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      ranks[i] = rank_of(keys[i] + biases[i]) & (expert(i) < routing_.count ? ~0U : 0U);
    int own = 0;
#pragma unroll 1
    for (int slot = 0; slot < slots; ++slot) {
      uint32_t best = 0;
      int best_expert = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        if (ranks[i] > best) best = ranks[i], best_expert = expert(i);
      const bool leads = best == largest_in_warp(best);
      const int winner = ~largest_in_warp(leads ? ~best_expert : 0);
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        if (expert(i) == winner) ranks[i] = 0;
      if (lane_id() == slot) own = winner;
    }
    return own;
  }

  const Routing& routing_;
  const Router& router_;
  const int row_;
  const float* const logits_;
  float shift_ = 0;
  float share_ = 1;
};

}  // namespace tessera::gpu
