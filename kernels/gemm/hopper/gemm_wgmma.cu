// The prefill GEMM on Hopper: weights are dequantised in registers, into wgmma's A.
//
// Work      As in gemm_pipeline.cuh. Each of the two warpgroups dequantises its next round of tiles
//           while the previous ones are multiplied.
// Numerics  f16 weights and activations, f32 sums. There is no split-K, so all shapes give the same
//           bits.
// Roofline  At 256 tokens a tile keeps the tensor cores busy for 512 cycles and takes a warp about
//           80 instructions to dequantise: the bound is the f16 rate, as with unquantised weights.
#include "kernels/device/cuda/kernels.h"
#include "kernels/gemm/hopper/gemm_pipeline.cuh"

namespace tessera::gpu {
namespace {

using namespace pipeline;

template <class Shape>
class HalfConsumer {
  using S = Shared<Shape>;
  using Sums = float[Shape::kTokens / 2];
  static constexpr int kRound = Shape::kRound;
  using Fragments = uint4[kRound * kTileSteps];

 public:
  GPU_INLINE HalfConsumer(const Problem& p, int strip) : p_(p), strip_(strip) {}

  GPU_INLINE void run(const Job& job) {
    Sums sums;
    Fragments even, odd;
    for (int tile = 0;; tile += 2 * kRound) {
      dequantise(job, tile, even);
      multiply(job, tile, even, sums);
      if (tile + kRound >= job.tiles) break;
      dequantise(job, tile + kRound, odd);
      multiply(job, tile + kRound, odd, sums);
      if (tile + 2 * kRound >= job.tiles) break;
    }
    const Epilogue<Shape::kTokens / 2> epilogue(p_, job);
    wgmma_wait<0>();
    pin(sums);
    S::rings().tokens.release_by_warp(multiplying_);
    epilogue.run(sums);
  }

 private:
  // The layout is chosen here and not around the loop: with a loop for each, the assembler would
  // wait for every wgmma.
  GPU_INLINE void dequantise(const Job& job, int index, Fragments& fragments) {
    if ((index & (job.part.slab_tiles - 1)) == 0) S::rings().slabs.await(slabs_);
    with_tile(job.part.segment.layout, [&](auto tag) GPU_INLINE_LAMBDA {
      using Tile = typename decltype(tag)::Type;
      Tile tiles[kRound];
      const int first = kRound < Tile::kSlabTiles ? index & (Tile::kSlabTiles - kRound) : 0;
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        // Past the last tile, any finite weights will do: the activations there read as zeros.
        const bool present = Tile::kSharesFactors || index + i < job.tiles;
        tiles[i].read(job.part.segment, S::slab(p_, slabs_.slot, strip_),
                      present ? first + i : first, lane_id());
      }
#pragma unroll
      for (int step = 0; step < kRound * kTileSteps; ++step)
        fragments[step] = bits_as<uint4>(
            weight_fragment(tiles[step / kTileSteps], step % kTileSteps, job.part.segment));
    });
    pin(fragments);
  }

  // Returns once the round before is done, which frees its fragments and its activations.
  GPU_INLINE void multiply(const Job& job, int index, const Fragments& fragments, Sums& sums) {
    S::rings().tokens.await(tokens_);
    const Descriptor tokens = Descriptor::of(S::tokens(tokens_.slot));
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kRound * kTileSteps; ++step)
      wgmma(sums, fragments[step],
            tokens + step / kTileSteps * S::kBoxBytes + step % kTileSteps * kStepCols * 2,
            step > 0 || index > 0);
    wgmma_commit();
    // Only now have the loads of f16 weights surely ended, as nothing else has used them.
    if (((index + kRound) & (job.part.slab_tiles - 1)) == 0 || index + kRound >= job.tiles) {
      S::rings().slabs.release_by_thread(slabs_.slot);
      slabs_.advance(p_.slab_stages);
    }
    wgmma_wait<1>();
    if (index > 0) S::rings().tokens.release_by_warp(multiplying_);
    multiplying_ = tokens_.slot;
    tokens_.advance(p_.token_stages);
  }

  const Problem& p_;
  const int strip_;
  Cursor slabs_, tokens_;
  int multiplying_ = 0;
};

template <int kWidth>
struct HalfShape {
  using Consumer = HalfConsumer<HalfShape>;
  static constexpr int kTokens = kWidth, kBoxTiles = 1;
  // Jobs of few tokens would otherwise wait on the rings' latency.
  static constexpr int kRound = 256 / kTokens;
};

}  // namespace

void gemm_wgmma(Stream& stream, const Gemm& gemm) {
  if (gemm.is_fp8()) return gemm_fp8_wgmma(stream, gemm);
  stream.note("gemm/wgmma");
  normalise_source(stream, gemm);
  multiply<HalfShape>(stream, gemm, gemm.x);
}

}  // namespace tessera::gpu
