// One warp routes one row: for the routing kernel, or ahead of other work.
#pragma once

#include "kernels/gpu/expert_kernels.h"
#include "kernels/gpu/intrinsics.cuh"

namespace tessera::gpu {

struct Route {
  int expert;
  float weight;
};

class Chooser {
 public:
  GPU_INLINE Chooser(const Routing& routing, int row)
      : routing_(routing),
        router_(routing.router),
        row_(row),
        logits_(routing.logits + static_cast<size_t>(row) * routing.count) {}

  // Lane i gets the row's route i, and stores it if asked to.
  GPU_INLINE Route choose(bool stores) {
    const Routes& routes = routing_.routes;
    const int expert = routing_.count <= 4 * kWarp   ? choose_among<4>()
                       : routing_.count <= 8 * kWarp ? choose_among<8>()
                                                     : choose_among<kMostExperts / kWarp>();
    const bool used = lane_id() < routes.used;
    const float own = used ? score(logits_[expert]) : 0;
    float weight = router_.scale * own;
    if (router_.expert_scales != nullptr) weight *= router_.expert_scales[expert];
    if (router_.renormalise) weight /= warp_reduce(own, Sum{}) + kLeastScoreSum;
    if (stores && used) {
      routes.experts[row_ * routes.used + lane_id()] = expert;
      routes.weights[row_ * routes.used + lane_id()] = weight;
    }
    return {expert, weight};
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

  GPU_INLINE float score(float logit) const {
    if (router_.score == ExpertScore::kSoftmax) return __expf(logit - shift_) * share_;
    const float softplus = fmaxf(logit, 0) + log_of_one_plus(__expf(-fabsf(logit)));
    return softplus * rsqrtf(fmaxf(softplus, 0x1p-126F));
  }

  // For x from 0 to 1, as 2 atanh(x / (2 + x)). The library's has branches, which would make a
  // lane's scores wait for each other.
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
    return router_.table[token * routing_.routes.used + min(lane_id(), routing_.routes.used - 1)];
  }

  // A lane has the experts lane, lane + 32 and so on.
  template <int kEach>
  GPU_INLINE int choose_among() {
    const auto expert = [](int i) { return i * kWarp + lane_id(); };
    float logits[kEach];
    float biases[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const bool exists = expert(i) < routing_.count;
      logits[i] = exists ? logits_[expert(i)] : -INFINITY;
      biases[i] = exists && router_.bias != nullptr ? router_.bias[expert(i)] : 0;
    }
    if (router_.score == ExpertScore::kSoftmax) prepare_softmax(logits);
    if (router_.table != nullptr) return look_up();

    uint32_t ranks[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      ranks[i] = expert(i) < routing_.count ? rank_of(score(logits[i]) + biases[i]) : 0;
    int own = 0;
#pragma unroll 1
    for (int slot = 0; slot < routing_.routes.used; ++slot) {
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
