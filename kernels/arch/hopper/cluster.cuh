// Thread block clusters: co-scheduled blocks that can signal and fill each other's shared memory.
#pragma once

#include "kernels/arch/hopper/tma.cuh"

namespace tessera::gpu {

// A barrier for all threads of the cluster.
GPU_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Arrives at the same barrier of the cluster's block `rank`.
GPU_INLINE void arrive_in_block(Barrier& barrier, int rank) {
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier.address()),
      "r"(rank)
      : "memory");
}

// Writes to the same place in block `rank`, and counts the bytes at the same barrier there.
GPU_INLINE void send_to_block(float4* shared, float4 value, Barrier& done, int rank) {
  asm volatile(
      "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, "
      "%1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, "
      "[done]; }" ::"r"(shared_address(shared)),
      "r"(done.address()), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

// A multicast copy_box(): read once, and written to both blocks of a pair.
GPU_INLINE void copy_box_to_pair(void* shared, const CUtensorMap& map, int row, int col,
                                 Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(col), "r"(row), "r"(done.address()), "h"(uint16_t{3})
      : "memory");
}

}  // namespace tessera::gpu
