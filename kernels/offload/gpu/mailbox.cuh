// Posting to a Mailbox, for a kernel of one block.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/offload/gpu/mailbox.h"

namespace tessera::gpu {

// All threads must take part.
GPU_INLINE void post_request(const Mailbox& box, const CpuRequest& request, const HalfRows& x) {
  const int quads = request.cols / 4;
#pragma unroll 4
  for (int i = threadIdx.x; i < request.rows * quads; i += blockDim.x) {
    const int row = i / quads;
    const auto halves = load<Words<2>>(x.row(row) + 4 * (i % quads));
    const float2 low = unpack_halves(halves.at[0]), high = unpack_halves(halves.at[1]);
    const float scale = x.row_scales[row];
    store(box.input + size_t{4} * i,
          float4{scale * low.x, scale * low.y, scale * high.x, scale * high.y});
  }
  if (threadIdx.x == 0) box.header->request = request;
  __syncthreads();
  if (threadIdx.x != 0) return;
  const uint32_t ticket = box.tickets->posted + 1;
  *box.tickets = {ticket, 1};
  __threadfence_system();  // Orders the whole block's writes, which the barrier has shown this
                           // thread.
  *static_cast<volatile uint32_t*>(&box.header->posted) = ticket;
}

}  // namespace tessera::gpu
