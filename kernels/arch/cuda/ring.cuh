// The ring of buffers through which producer warps feed others.
#pragma once

#include "kernels/arch/cuda/bulk_copy.cuh"

namespace tessera::gpu {

// How far a producer or a reader has come round a ring.
struct Cursor {
  int slot = 0;
  uint32_t lap = 0;

  GPU_INLINE void advance(int stages) {
    if (++slot == stages) slot = 0, lap ^= 1;
  }
};

// The barriers of up to kStages buffers that some warps fill and others read, in order.
template <int kStages>
struct Ring {
  Barrier full[kStages];
  Barrier empty[kStages];

  // By all threads of the block, before a block barrier.
  GPU_INLINE void init(int readers, int writers = 1) {
    if (threadIdx.x >= kStages) return;
    full[threadIdx.x].init(writers);
    empty[threadIdx.x].init(readers);
    if (kHasBulkCopies) publish_shared();
  }

  // For a producer: waits until the buffer is free, and gives the barrier that says it is full.
  GPU_INLINE Barrier& acquire(Cursor at) {
    empty[at.slot].wait(at.lap ^ 1);
    return full[at.slot];
  }

  GPU_INLINE void await(Cursor at) { full[at.slot].wait(at.lap); }

  // A reader is a warp: after its wgmma is done, or else after __syncwarp().
  GPU_INLINE void release_by_warp(int slot) {
    if (lane_id() == 0) empty[slot].arrive();
  }

  // Or each thread answers for its own loads.
  GPU_INLINE void release_by_thread(int slot) { empty[slot].arrive(); }
};

}  // namespace tessera::gpu
