// RopeCacheOp, in one pass over q, k and v.
//
// Roofline  Bound by memory: 4 bytes in and 2 out for each value.
#include "kernels/attention/gpu/attention.h"
#include "kernels/attention/gpu/rope.cuh"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 4;

template <int kSize, int kHeads>
__global__ void __launch_bounds__(kWarps* kWarp)
    rope_kernel(Rotation rotation, BatchView batch, KvLayer cache, HalfRows queries) {
  const int token = blockIdx.x;
  const int first_head = (blockIdx.y * kWarps + warp_id()) * kHeads;
  start_next_kernel();
  const HeadRotor<kSize> rotor(rotation, batch, token);
  const int end = rotor.end(cache);
  await_inputs();
  typename HeadRotor<kSize>::Head heads[kHeads];
#pragma unroll
  for (int n = 0; n < kHeads; ++n) heads[n] = rotor.read(min(first_head + n, end - 1));
#pragma unroll
  for (int n = 0; n < kHeads; ++n) {
    const int head = first_head + n;
    if (head < end)
      rotor.finish(head, heads[n], cache,
                   [&](int col) { return queries.row(token) + head * kSize + col; });
  }
  if (first_head == 0 && lane_id() == 0) queries.row_scales[token] = 1;
}

}  // namespace

void rotate_and_cache(Stream& stream, const Rotation& rotation, const BatchView& batch,
                      KvLayer cache, const HalfRows& queries) {
  const int heads = batch.shape.heads + 2 * batch.shape.kv_heads;
  with_head_size(batch.shape.size, [&](auto size) {
    // Few tokens need the shortest path; many need loads in flight, and fewer sines.
    constexpr int kMany = size() <= 128 ? 6 : size() == 256 ? 3 : 2;
    const bool few = queries.rows <= 128;
    stream.launch(few ? rope_kernel<size(), 1> : rope_kernel<size(), kMany>,
                  {dim3(queries.rows, ceil_div(heads, kWarps * (few ? 1 : kMany))), kWarps * kWarp},
                  rotation, batch, cache, queries);
  });
}

}  // namespace tessera::gpu
