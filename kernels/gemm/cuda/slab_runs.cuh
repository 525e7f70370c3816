// The GEMV's inner loop: how the warps of a block stream some consecutive strips past one token.
//
// The strips' slabs are cut into equal *runs*, one for each warp of a *team*. A warp takes its run
// through a ring of its own, with no barrier, and leaves a partial sum for each strip that it has
// met.
#pragma once

#include <algorithm>

#include "kernels/arch/cuda/bulk_copy.cuh"
#include "kernels/gemm/cuda/block_shares.h"
#include "kernels/gemm/cuda/raw_sums.cuh"
#include "kernels/gemm/cuda/staged_token.cuh"

namespace tessera::gpu {

inline constexpr int kRunWarps = 32;  // The most in a block.
inline constexpr int kRingSlabs = 2;  // More would only delay the token, which queues behind them.
inline constexpr int kStripPairs = kTileRows / 2;

// Division by a reciprocal, for numbers below 2^20. A true division takes some twenty instructions.
struct Divisor {
  int value = 1;
  float inverse = 1;

  static Divisor of(int value) { return {value, 1.0F / static_cast<float>(value)}; }
  GPU_INLINE int divide(int number) const { return __float2int_rz((number + 0.5F) * inverse); }
};

struct RunPlan {
  int slab_bytes = 0;
  int last_slab_bytes = 0;  // Of a strip.
  Divisor strip_slabs;
  Divisor run_slabs;
  int strips = 0;  // The most for one team.
  int warps = 0;   // Those of a team that have a run.
  int ring_bytes = 0;
  int skew_mask = 0;     // If it fits, a ring starts as far into a line as its source does.
  bool in_bulk = false;  // Whether bulk copies fill the rings, which keeps no warp waiting.

  // Plans for as many of `warps` as have rings that fit in `shared_bytes`, which may be none.
  static RunPlan of(const Stream& stream, const Segment& segment, int strips, int warps,
                    int shared_bytes) {
    RunPlan plan{.strips = strips, .in_bulk = stream.overlap};
    with_tile(segment.layout, [&](auto tag) {
      using Tile = typename decltype(tag)::Type;
      plan.slab_bytes = Tile::slab_bytes(segment);
      plan.strip_slabs = Divisor::of(ceil_div(segment.col_tiles, Tile::kSlabTiles));
    });
    plan.last_slab_bytes = segment.strip_bytes - (plan.strip_slabs.value - 1) * plan.slab_bytes;
    const int slabs = strips * plan.strip_slabs.value;
    for (; warps > 0; --warps) {
      plan.run_slabs = Divisor::of(ceil_div(slabs, warps));
      plan.warps = ceil_div(slabs, plan.run_slabs.value);
      const int held_bytes = std::min(kRingSlabs, plan.run_slabs.value) * plan.slab_bytes;
      for (const int line : {kSharedLineBytes, kChunkBytes}) {
        plan.skew_mask = line - kChunkBytes;
        plan.ring_bytes = round_up(held_bytes + plan.skew_mask, line);
        if (plan.team_bytes() <= shared_bytes) return plan;
      }
    }
    return {};
  }

  // A team's shared memory: its partial sums, then its rings.
  constexpr int sums_bytes() const {
    return round_up<int>((warps + strips) * kStripPairs * sizeof(float2), kSharedLineBytes);
  }
  constexpr int team_bytes() const { return sums_bytes() + warps * ring_bytes; }

  // The sum for a pair of rows, counted through the team's strips, added in a fixed order. Call it
  // after a block barrier.
  GPU_INLINE float2 total(const uint8_t* team, unsigned pair) const {
    const int first_slab = pair / kStripPairs * strip_slabs.value;
    const int last = run_slabs.divide(first_slab + strip_slabs.value - 1);
    const float2* shares = reinterpret_cast<const float2*>(team) + pair;
    float2 sum{0, 0};
#pragma unroll 1
    for (int first = run_slabs.divide(first_slab); first <= last; first += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 share = first + i <= last ? shares[(first + i) * kStripPairs] : float2{0, 0};
        sum = {sum.x + share.x, sum.y + share.y};
      }
    }
    return sum;
  }
};

class SlabRun {
 public:
  // For warp `member` of the team whose memory is at `team`, and whose `strips` start at `weights`.
  GPU_INLINE SlabRun(const RunPlan& plan, const Segment& segment, const uint8_t* weights,
                     int strips, uint8_t* team, int member)
      : plan_(plan), segment_(segment) {
    const int first = member * plan.run_slabs.value;
    const int strip = uniform(plan.strip_slabs.divide(first));
    count_ = uniform(min(strips * plan.strip_slabs.value - first, plan.run_slabs.value));
    slab_ = next_slab_ = first - strip * plan.strip_slabs.value;
    next_ = weights + (strip * segment.strip_bytes + slab_ * plan.slab_bytes);
    const int skew = reinterpret_cast<uintptr_t>(next_) & plan.skew_mask;
    ring_ = team + (plan.sums_bytes() + member * plan.ring_bytes + skew);
    // No two warps have the same sum of `member` and strip.
    sums_ = reinterpret_cast<float2*>(team) + (member + strip) * kStripPairs;
    if (in_bulk()) {
      __shared__ Barrier barriers[kRunWarps][kRingSlabs];
      full_ = barriers[uniform_warp_id()];
      if (lane_id() < kRingSlabs) full_[lane_id()].init(1);
      publish_shared();
      __syncwarp();
    }
#pragma unroll 1
    for (int slot = 0; slot < kRingSlabs; ++slot) {
      if (slot < count_) request<0>(slot, ring_ + slot * plan.slab_bytes, next_bytes());
      commit_copies();
    }
  }

  GPU_INLINE void multiply(StagedToken token) {
    with_tile(segment_.layout, [&](auto tag) GPU_INLINE_LAMBDA {
      multiply_as<typename decltype(tag)::Type>(token);
    });
  }

 private:
  GPU_INLINE bool in_bulk() const { return kHasBulkCopies && plan_.in_bulk; }

  // Starts to copy the next slab. kMaxBytes is 0 where the layout is not known.
  template <int kMaxBytes>
  GPU_INLINE void request(int slot, uint8_t* to, int bytes) {
    constexpr int kPass = kWarp * kChunkBytes;
    const int own = lane_id() * kChunkBytes;
    if (!in_bulk()) {
#pragma unroll(kMaxBytes > 0 ? kMaxBytes / kPass + 1 : 1)
      for (int at = 0; at < (kMaxBytes > 0 ? kMaxBytes : bytes); at += kPass)
        if (own < bytes - at) copy_async(to + own + at, next_ + own + at);
    } else if (lane_id() == 0) {
      full_[slot].arrive_expecting(bytes);
      copy_bulk(to, next_, bytes, full_[slot]);
    }
    next_ += bytes;
  }

  GPU_INLINE void await(unsigned step) const {
    if (in_bulk()) return full_[step % kRingSlabs].wait(step / kRingSlabs % 2);
    await_copies<kRingSlabs - 1>();
    __syncwarp();
  }

  GPU_INLINE int next_bytes() {
    const bool last = ++next_slab_ == plan_.strip_slabs.value;
    if (last) next_slab_ = 0;
    return last ? plan_.last_slab_bytes : plan_.slab_bytes;
  }

  template <class Tile>
  GPU_INLINE void multiply_as(StagedToken token) {
    constexpr int kTiles = Tile::kSlabTiles;
    constexpr bool kWhole = Tile::kSharesFactors || kTiles == 1;  // No slab is short.
    const int slab_bytes = Tile::slab_bytes(segment_);
    const int tiles = segment_.col_tiles;
    float2 sum{0, 0};
    int tile = slab_ * kTiles;
#pragma unroll 1
    for (int step = 0; step < count_; ++step) {
      const int slot = static_cast<unsigned>(step) % kRingSlabs;
      uint8_t* slab = ring_ + slot * slab_bytes;
      const uint4 groups = token.groups<kTiles>(tile);
      const float row_scale = token.row_scale(tile);
      await(step);
      const float2 part =
          raw_sums<Tile>(segment_, slab, kWhole ? kTiles : min(tiles - tile, kTiles), groups);
      sum = {fmaf(row_scale, part.x, sum.x), fmaf(row_scale, part.y, sum.y)};
      __syncwarp();
      if (step + kRingSlabs < count_)
        request<Tile::kMaxSlabBytes>(slot, slab, kWhole ? slab_bytes : next_bytes());
      commit_copies();
      tile += kTiles;
      if (step + 1 < count_ && tile < tiles) continue;
      sums_[lane_id() / 4] = {warp_reduce<4>(sum.x, Sum{}), warp_reduce<4>(sum.y, Sum{})};
      sums_ += kStripPairs;
      sum = {0, 0};
      tile = 0;
    }
  }

  const RunPlan& plan_;
  const Segment& segment_;
  const uint8_t* next_;  // The next slab to copy.
  uint8_t* ring_;
  Barrier* full_ = nullptr;
  float2* sums_;
  int count_;             // Of slabs.
  int slab_, next_slab_;  // Within their strips: the run's first, and the next to copy.
};

}  // namespace tessera::gpu
