// A ring of shared-memory buffers, through which producer warps feed consumer warps.
#pragma once

#include "kernels/arch/cuda/bulk_copy.cuh"

namespace tessera::gpu {

// A producer's or consumer's position in a Ring: its slot, and the phase parity.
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

  // All threads of the block call this, before a block barrier.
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

  // A bulk copy can overtake loads that are still under way, so a reader may only free a slot once
  // it has used what it loaded.

  // Frees a slot for a whole warp. Call it after the warp's wgmma is done, or else after
  // __syncwarp().
  GPU_INLINE void release_by_warp(int slot) {
    if (lane_id() == 0) empty[slot].arrive();
  }

  // Frees a slot for one thread, in a ring whose readers are single threads.
  GPU_INLINE void release_by_thread(int slot) { empty[slot].arrive(); }
};

}  // namespace tessera::gpu
