// The prefill GEMM of FP8 weights on Hopper. Their bytes are wgmma's A operand as they lie.
//
// Work      As in gemm_pipeline.cuh, with a round for each block of 128 columns. One warpgroup
//           scales its sums while the other multiplies.
// Numerics  E4M3 weights and activations. FP8's sums keep only 14 bits, so each block's starts from
//           zero, and is scaled into f32. All shapes give the same bits.
// Roofline  128 rows x 256 tokens x 128 columns keep the tensor cores busy for 1,024 cycles.
#include "kernels/device/cuda/kernels.h"
#include "kernels/gemm/cuda/fp8_rows.h"
#include "kernels/gemm/hopper/gemm_pipeline.cuh"

namespace tessera::gpu {
namespace {

using namespace pipeline;

template <class Shape>
class Fp8Consumer {
  using S = Shared<Shape>;
  // Registers hold a job's sums, and those of one wgmma of so many tokens.
  static constexpr int kPartTokens = Shape::kTokens < 128 ? Shape::kTokens : 128;
  static constexpr int kParts = Shape::kTokens / kPartTokens;

 public:
  GPU_INLINE Fp8Consumer(const Problem& p, int strip) : p_(p), strip_(strip) {}

  GPU_INLINE void run(const Job& job) {
    float sums[Shape::kTokens / 2] = {};
    read(job);
    for (int left = job.tiles; left > 0; left -= Shape::kRound) {
      const float scales[] = {scales_.x * kFp8RowsUnit, scales_.y * kFp8RowsUnit};
      S::rings().tokens.await(tokens_);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        float block[kPartTokens / 2];
        multiply(part, block);
        if (part == kParts - 1) {
          S::rings().tokens.release_by_warp(tokens_.slot);
          tokens_.advance(p_.token_stages);
          if (left > Shape::kRound) read(job);  // Their latency passes under the scaling.
        }
#pragma unroll
        for (int i = 0; i < kPartTokens / 2; ++i) {
          float& sum = sums[part * kPartTokens / 2 + i];
          sum = fmaf(block[i], scales[i / 2 % 2], sum);
        }
        pin(sums);
      }
    }
    Epilogue<Shape::kTokens / 2>(p_, job).run(sums);
  }

 private:
  GPU_INLINE void read(const Job& job) {
    S::rings().slabs.await(slabs_);
#pragma unroll
    for (int i = 0; i < Shape::kRound; ++i) {
      Fp8Tile tile;
      tile.read(job.part.segment, S::slab(p_, slabs_.slot, strip_), i, lane_id());
      weights_[2 * i] = tile.operand(0), weights_[2 * i + 1] = tile.operand(1);
      if (i == 0) scales_ = tile.scales;
    }
  }

  GPU_INLINE void multiply(int part, float (&block)[kPartTokens / 2]) {
    constexpr int kOperandBytes = 32;
    const Descriptor tokens =
        Descriptor::of(S::tokens(tokens_.slot)) + part * kPartTokens * kPanelRowBytes;
    pin(weights_);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 2 * Shape::kRound; ++i)
      wgmma_fp8(block, weights_[i], tokens + i * kOperandBytes, i > 0);
    wgmma_commit();
    if (part == 0) {  // Only now have the loads of the weights surely ended.
      S::rings().slabs.release_by_thread(slabs_.slot);
      slabs_.advance(p_.slab_stages);
    }
    wgmma_wait<0>();
    pin(block);
  }

  const Problem& p_;
  const int strip_;
  Cursor slabs_, tokens_;
  uint4 weights_[2 * Shape::kRound];
  float2 scales_;
};

template <int kWidth>
struct Fp8Shape {
  using Consumer = Fp8Consumer<Fp8Shape>;
  static constexpr int kTokens = kWidth, kBoxTiles = 2, kRound = 2;
};

}  // namespace

void gemm_fp8_wgmma(Stream& stream, const Gemm& gemm) {
  stream.note("gemm/fp8-wgmma");
  multiply<Fp8Shape>(stream, gemm, fp8_input(stream, gemm));
}

}  // namespace tessera::gpu
