// The decode GEMM on wgmma, fed by TMA. It gives the bits that mma.sync gives the GEMV.
#include "kernels/arch/hopper/tma.cuh"
#include "kernels/arch/hopper/wgmma_widths.cuh"
#include "kernels/device/cuda/kernels.h"
#include "kernels/gemm/cuda/gemm_split_k.cuh"

namespace tessera::gpu {
namespace {

struct WgmmaCore {
  static constexpr const char* kName = "gemm/split-k-wgmma";
  static constexpr int kQuantum = kWarpgroup / kWarp, kWriters = 1;
  static constexpr int kMinTokens = 16, kMaxTokens = 128;
  using Source = CUtensorMap;

  static Source source(const HalfRows& x, int tokens) {
    return map_halves(x.values, x.rows, x.stride, tokens);
  }

  template <int kTokens>
  GPU_INLINE static void copy_tiles(const Source& x, int first, int count, uint8_t* stage,
                                    Barrier& full) {
    if (lane_id() == 0) full.arrive_expecting(count * kTokens * kTokenRowBytes);
    __syncwarp();
    if (lane_id() < count)
      copy_box(stage + lane_id() * kTokens * kTokenRowBytes, x, 0, (first + lane_id()) * kTileCols,
               full);
  }

  template <int kSums, int kSteps, class Await>
  GPU_INLINE static void multiply(float (&sums)[kSums], uint4 (&fragments)[kSteps], uint8_t* stage,
                                  Await await) {
    constexpr int kTileBytes = 2 * kSums * kTokenRowBytes;
    pin(fragments);
    await();
    const Descriptor tokens = Descriptor::of(stage);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma(sums, fragments[step],
            tokens + step / kTileSteps * kTileBytes + step % kTileSteps * kStepCols * 2);
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
  }
};

}  // namespace

void gemm_decode_wgmma(Stream& stream, const Gemm& gemm) { gemm_decode<WgmmaCore>(stream, gemm); }

}  // namespace tessera::gpu
