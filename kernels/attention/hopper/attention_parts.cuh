// What Hopper's two attention kernels share.
#pragma once

#include "kernels/arch/gpu/fragments.cuh"
#include "kernels/arch/hopper/tma.cuh"
#include "kernels/arch/hopper/wgmma.cuh"
#include "kernels/attention/gpu/attention.cuh"

namespace tessera::gpu {

struct AttentionProblem {
  CUtensorMap keys, values;
  Attention a;

  static AttentionProblem of_pages(const Attention& a) {
    const HeadShape shape = a.batch.shape;
    const size_t rows = static_cast<size_t>(a.cache.pages) * shape.kv_heads * kPageTokens;
    return {map_halves(a.cache.keys, rows, shape.size, kPageTokens),
            map_halves(a.cache.values, rows, shape.size, kPageTokens), a};
  }
};

template <int kRows, int kSize>
struct Panels {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  uint8_t data[kSize / kPanelCols][kPanelBytes];

  GPU_INLINE uint8_t* at(int row, int chunk) {
    return SharedTile<kPanelRowBytes>{data[chunk / 8]}.at(row, chunk % 8);
  }
  // The byte offset of MMA step `step`, of 16 columns each.
  static constexpr int offset(int step) { return step / 4 * kPanelBytes + step % 4 * 32; }
};

// Assigns jobs to workers in zigzag order, forwards and then backwards, which evens out their
// loads.
template <class Visit>
GPU_INLINE void deal(int jobs, int worker, int workers, Visit visit) {
  for (int round = 0;; ++round) {
    const int job = round * workers + (round % 2 == 0 ? worker : workers - 1 - worker);
    if (job >= jobs) return;
    visit(job);
  }
}

// Ends a warp's copy_async() into a ring's buffer.
GPU_INLINE void publish_copies() {
  commit_copies();
  await_copies<0>();
  publish_shared();
  __syncwarp();
}

// The online softmax of a lane's two rows of wgmma's accumulators.
struct Softmax {
  float best[2] = {kNoScore, kNoScore};
  float total[2] = {};
  float kept[2];  // The last add()'s rescaling of all that came before it.

  // Hides the keys that are not among visible(half), for each of the two rows.
  template <int kScores, class Visible>
  GPU_INLINE static void mask(float (&scores)[kScores], int first_key, Visible visible) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const VisibleKeys keys = visible(i / 2 % 2);
      const unsigned behind = keys.last - first_key - lane_id() % 4 * 2;
      if (behind - (i / 4 * 8 + i % 2) >= keys.reach) scores[i] = -INFINITY;
    }
  }

  // Turns scores into weights relative to each row's running maximum.
  template <int kScores>
  GPU_INLINE void add(float (&scores)[kScores], float log2_scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = -INFINITY;
#pragma unroll
      for (int i = 2 * half; i < kScores; i += 4)
        largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
      const float new_best = fmaxf(best[half], warp_reduce<4>(largest, Max{}) * log2_scale);
      kept[half] = fast_exp2(best[half] - new_best);
      best[half] = new_best;
      total[half] *= kept[half];
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], log2_scale, -best[i / 2 % 2]));
      total[i / 2 % 2] += scores[i];
    }
  }

  GPU_INLINE float share(const Attention& a, const QueryTile& tile, int kv_head, int query,
                         int half) const {
    return softmax_normaliser(a, tile, kv_head, query, best[half],
                              warp_reduce<4>(total[half], Sum{}));
  }
};

// Rounds the softmax weights to f16, as the A operand of the PV GEMM.
template <int kSteps>
GPU_INLINE void round_weights(const float (&scores)[8 * kSteps], uint4 (&weights)[kSteps]) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const float* s = scores + 8 * step;
    weights[step] = {pack_halves(s[0], s[1]), pack_halves(s[2], s[3]), pack_halves(s[4], s[5]),
                     pack_halves(s[6], s[7])};
  }
}

}  // namespace tessera::gpu
