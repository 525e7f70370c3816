// How a warp of a decode GEMM streams its weights: through a ring of slabs that it fills itself.
#pragma once

#include <algorithm>

#include "kernels/arch/cuda/bulk_copy.cuh"
#include "kernels/arch/gpu/divisor.cuh"
#include "kernels/arch/gpu/fragments.cuh"
#include "kernels/gemm/cuda/split_k.h"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {

struct RingPlan {
  static constexpr int kMaxDepth = 8;
  static constexpr int kMinDepth = 2;

  int slab_tiles = 0, slab_bytes = 0;
  int split_bytes = 0;
  int depth = 0;  // In slabs; 0 if too few fit.
  bool in_bulk = false;

  // For `warps` rings that should take `wanted_bytes` together, and may take `max_bytes`.
  static RingPlan of(const Stream& stream, const Segment& segment, SplitK splits, int warps,
                     int wanted_bytes, int max_bytes) {
    RingPlan plan{.in_bulk = stream.overlap};
    with_tile(segment.layout, [&](auto tag) {
      plan.slab_tiles = decltype(tag)::Type::kSlabTiles;
      plan.slab_bytes = decltype(tag)::Type::slab_bytes(segment);
    });
    plan.split_bytes = splits.tiles / plan.slab_tiles * plan.slab_bytes;
    plan.depth = std::clamp(wanted_bytes / (warps * plan.slab_bytes), kMinDepth, kMaxDepth);
    while (plan.depth >= kMinDepth && warps * plan.bytes() > max_bytes) --plan.depth;
    if (plan.depth < kMinDepth) return {};
    return plan;
  }

  // A ring's barriers, then its slabs.
  constexpr int bytes() const {
    return round_up(depth * slab_bytes, kSharedLineBytes) + kSharedLineBytes;
  }
};

// A warp's work: the same split of some strips, each of which is a *run* of slabs.
struct Runs {
  const uint8_t* start = nullptr;
  int bytes = 0;
  int gap = 0;  // Between two runs.
  int count = 0;

  // `count` strips, of which the first is `strip` and the others `step` strips apart.
  GPU_INLINE static Runs of(const RingPlan& plan, const Segment& segment, int split, int strip,
                            int step, int count) {
    const int begin = split * plan.split_bytes;
    const int bytes = min(plan.split_bytes, segment.strip_bytes - begin);
    return {segment.strip(strip) + begin, bytes, step * segment.strip_bytes - bytes, count};
  }
};

class WeightRing {
 public:
  GPU_INLINE WeightRing(const RingPlan& plan, uint8_t* memory)
      : plan_(plan), full_(reinterpret_cast<Barrier*>(memory)) {}

  GPU_INLINE void init() {
    if (lane_id() < plan_.depth) full_[lane_id()].init(in_bulk() ? 1 : kWarp);
    if (kHasBulkCopies) publish_shared();
    __syncwarp();
  }

  // Requests the first lap of slabs, or only so many of them. fill() then does the rest.
  GPU_INLINE void start(const Runs& runs, int slabs = RingPlan::kMaxDepth) {
    runs_ = runs;
    left_ = runs.bytes;
    fill(0, slabs);
  }
  GPU_INLINE void fill(int first, int end = RingPlan::kMaxDepth) {
#pragma unroll 1
    for (int slot = first; slot < min(end, plan_.depth) && runs_.count > 0; ++slot)
      request<0>(slot);
  }

  GPU_INLINE const uint8_t* await() const {
    full_[slot_].wait(lap_);
    return slab(slot_);
  }

  // The slab from await() has been read.
  template <class Tile>
  GPU_INLINE void release() {
    __syncwarp();
    if (runs_.count > 0) request<Tile::kMaxSlabBytes>(slot_);
    if (++slot_ == plan_.depth) slot_ = 0, lap_ ^= 1;
  }

 private:
  GPU_INLINE bool in_bulk() const { return kHasBulkCopies && plan_.in_bulk; }
  GPU_INLINE uint8_t* slab(int slot) const {
    return reinterpret_cast<uint8_t*>(full_) + kSharedLineBytes + slot * plan_.slab_bytes;
  }

  // kMaxBytes is 0 where the layout is not known.
  template <int kMaxBytes>
  GPU_INLINE void request(int slot) {
    constexpr int kPassBytes = kWarp * kChunkBytes;
    const int bytes = min(left_, plan_.slab_bytes);
    if (!in_bulk()) {
      const int own = lane_id() * kChunkBytes;
#pragma unroll(kMaxBytes > 0 ? kMaxBytes / kPassBytes + 1 : 1)
      for (int at = 0; at < (kMaxBytes > 0 ? kMaxBytes : bytes); at += kPassBytes)
        if (own < bytes - at) copy_async(slab(slot) + own + at, runs_.start + own + at);
      full_[slot].arrive_after_copies();
    } else if (lane_id() == 0) {
      full_[slot].arrive_expecting(bytes);
      stream_bulk(slab(slot), runs_.start, bytes, full_[slot]);
    }
    left_ -= bytes;
    runs_.start += bytes + (left_ == 0 ? runs_.gap : 0);
    if (left_ == 0) left_ = runs_.bytes, --runs_.count;
  }

  const RingPlan& plan_;
  Barrier* const full_;
  Runs runs_;     // What is still to be requested,
  int left_ = 0;  // with so many bytes of the first run.
  int slot_ = 0;
  uint32_t lap_ = 0;
};

// Fetches tile `index` of a slab that has `present` tiles, but does not expand it. Past those any
// finite weights will do, as the input is zero there.
template <class Tile>
GPU_INLINE Tile fetch_tile(const Segment& segment, const uint8_t* slab, int index, int present) {
  Tile tile;
  tile.fetch(segment, slab, Tile::kSharesFactors || index < present ? index : 0, lane_id());
  return tile;
}

// The start of each run of the next matrix, as a GEMV or a split-K GEMM will divide it.
struct NextRuns {
  const uint8_t* data = nullptr;
  int strip_bytes = 0, split_bytes = 0;
  Divisor splits;
  int count = 0;
  int bytes = 0;  // For each.
  bool in_bulk = false;

  static NextRuns of(const Stream& stream, const MatrixHead& next) {
    constexpr int kBytes = 40 << 10;  // For each multiprocessor.
    if (next.strips == 0) return {};
    const Segment& segment = next.first;
    const SplitK splits = SplitK::of(stream, segment, next.strips);
    const int split_bytes = RingPlan::of(stream, segment, splits, 1, 0, INT32_MAX).split_bytes;
    const int each =
        kBytes / std::min(ceil_div(next.strips * splits.count, stream.multiprocessors), kGemvWarps);
    const int last_bytes = segment.strip_bytes - (splits.count - 1) * split_bytes;
    return {segment.data,
            segment.strip_bytes,
            split_bytes,
            Divisor::of(splits.count),
            segment.strips() * splits.count,
            std::min(each, last_bytes) / kChunkBytes * kChunkBytes,
            stream.overlap};
  }

  // By each warp that has finished, to keep the memory busy between two kernels.
  GPU_INLINE void prefetch(int warp) const {
    const int index = warp * gridDim.x + blockIdx.x;
    if (index >= count) return;
    const int strip = splits.divide(index), split = index - strip * splits.value;
    const uint8_t* start = data + static_cast<size_t>(strip) * strip_bytes + split * split_bytes;
    if (kHasBulkCopies && in_bulk) {
      if (lane_id() == 0) prefetch_bulk(start, bytes);
      return;
    }
#pragma unroll 1
    for (int at = 128 * lane_id(); at < bytes; at += 128 * kWarp) gpu::prefetch(start + at);
  }
};

}  // namespace tessera::gpu
