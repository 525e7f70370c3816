// A gated mix's `up` GEMM and its gated mean in one kernel, for decode on AMD's cards.
//
// Work      A block has one token and 16 columns of the result, and a warp for each stream's strip.
// Roofline  Bound by its launch: a token's weights are 3.5 MB in Q8_0, and later tokens find them
//           in the cache.
#include "kernels/device/hip/kernels.h"
#include "kernels/gemm/hip/half_dots.cuh"
#include "kernels/hyper_connections/gpu/gated_mix.cuh"
#include "kernels/hyper_connections/gpu/mix.h"

namespace tessera::gpu {
namespace {

// The grid is (token, columns).
__global__ void __launch_bounds__(kStreams* kWarp) weigh_dot_kernel(GatedMix mix, Segment up) {
  __shared__ WarpSums<kStreams> gated;
  const int row = blockIdx.x, first_col = blockIdx.y * kTileRows;
  const int first = uniform_warp_id() * mix.width() + first_col;
  const HalfDots dots(up);
  StripSums<HalfDots, 1> own{dots, {mix.low_act.row(row)}};
  with_tile(up.layout, [&](auto tag) GPU_INLINE_LAMBDA {
    using Tile = typename decltype(tag)::Type;
#pragma unroll 1
    for (int slab = 0; slab * Tile::kSlabTiles < up.col_tiles; ++slab)
      own.template add_slab<Tile>(up.strip(first / kTileRows), slab);
  });
  const float scale = mix.low_act.row_scales[row];
  const float2 logits = own.total(0);
  const float2 n = unpack_halves(load<uint32_t>(mix.normed.row(row) + first + lane_id() / 4 * 2));
  gated.put({fast_sigmoid(scale * logits.x) * n.x, fast_sigmoid(scale * logits.y) * n.y});
  __syncthreads();
  if (threadIdx.x >= kRowPairs) return;
  const float2 sum = gated.total(0, kStreams, threadIdx.x);
  store(mix.out.row(row) + first_col + 2 * threadIdx.x,
        pack_halves(sum.x * GatedMix::kSumToOut, sum.y * GatedMix::kSumToOut));
}

bool try_weigh_dot(Stream& stream, const GatedMix& mix, std::span<const Segment> up) {
  if (!stream.decodes() || !mix.can_hold(up)) return false;
  stream.note("gated_streams/dot");
  stream.launch(weigh_dot_kernel, {dim3(mix.rows(), mix.width() / kTileRows), kStreams * kWarp},
                mix, up.front());
  return true;
}

}  // namespace

const HcKernels* rdna_hyper_connections() {
  static constexpr HcKernels kKernels{.weigh = try_weigh_dot};
  return &kKernels;
}

}  // namespace tessera::gpu
