// The decode GEMM on mma.sync, fed by cp.async.
#include "kernels/arch/cuda/mma.cuh"
#include "kernels/device/cuda/kernels.h"
#include "kernels/gemm/cuda/gemm_split_k.cuh"

namespace tessera::gpu {
namespace {

struct MmaCore {
  static constexpr const char* kName = "gemm/split-k-mma";
  static constexpr int kQuantum = 1, kWriters = kWarp;
  static constexpr int kMinTokens = 16, kMaxTokens = 64;
  using Source = HalfRows;
  using Tokens = SharedTile<kTokenRowBytes>;

  static Source source(const HalfRows& x, int /*tokens*/) { return x; }

  // Rows past the last token keep what they held: nobody reads their sums.
  template <int kTokens>
  GPU_INLINE static void copy_tiles(const Source& x, int first, int count, uint8_t* stage,
                                    Barrier& full) {
    constexpr int kPassTokens = kWarp / Tokens::kChunks;
    const int token = lane_id() / Tokens::kChunks, chunk = lane_id() % Tokens::kChunks;
#pragma unroll 1
    for (int tile = first; tile < first + count; ++tile, stage += kTokens * kTokenRowBytes) {
      const bool present = tile * kTileCols < x.stride;
      const uint16_t* from = x.row(token) + (present ? tile * kTileCols : 0) + 8 * chunk;
#pragma unroll
      for (int i = 0; i < kTokens; i += kPassTokens)
        if (token + i < x.rows)
          copy_async(Tokens{stage}.at(token + i, chunk), from + i * x.stride, present);
    }
    full.arrive_after_copies();
  }

  template <int kSums, int kSteps, class Await>
  GPU_INLINE static void multiply(float (&sums)[kSums], const uint4 (&fragments)[kSteps],
                                  uint8_t* stage, Await await) {
    constexpr int kOctets = kSums / 4, kOctetBytes = 8 * kTokenRowBytes;
    await();
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      const uint8_t* own = Tokens{stage}.at(lane_id() % 8, step % kTileSteps * 2 + lane_id() / 8) +
                           step / kTileSteps * kOctets * kOctetBytes;
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        const uint4 b = load_matrices(own + j * kOctetBytes);
        mma_m16n8k16(sums + 4 * j, fragments[step], b.x, b.y);
        mma_m16n8k16(sums + 4 * j, fragments[step + 1], b.z, b.w);
      }
    }
    __syncwarp();
  }
};

}  // namespace

void gemm_decode_mma(Stream& stream, const Gemm& gemm) { gemm_decode<MmaCore>(stream, gemm); }

}  // namespace tessera::gpu
