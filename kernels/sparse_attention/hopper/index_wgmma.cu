// The indexer's scores on wgmma, within the kernel of sparse_attention/gpu/index_tiled.cuh.
//
// Work      A block is one warpgroup. While 64 keys meet a token's heads, it sums up the 64 before.
//           Two blocks share a multiprocessor, and each fills the other's gaps between tokens.
#include "kernels/arch/cuda/mma.cuh"
#include "kernels/arch/hopper/tma.cuh"
#include "kernels/arch/hopper/wgmma.cuh"
#include "kernels/sparse_attention/gpu/index_tiled.cuh"

namespace tessera::gpu::indexer {
namespace {

struct WarpgroupScorer {
  using MmaTraits = Mma;  // Whose keys and sums lie as wgmma's do.
  static constexpr int kTiles = 4;
  static constexpr int kHeadTiles = kStageRows / kFragmentRows;
  static constexpr int kPanelChunks = kPanelRowBytes / kChunkBytes;
  static constexpr int kPanelBytes = kStageRows * kPanelRowBytes;

  struct Tile {
    uint8_t* data;

    GPU_INLINE uint8_t* at(int row, int chunk) const {
      return SharedTile<kPanelRowBytes>{data + chunk / kPanelChunks * kPanelBytes}.at(
          row, chunk % kPanelChunks);
    }
  };

  GPU_INLINE static uint8_t* shared() { return aligned_shared(); }
  GPU_INLINE static void publish() { publish_shared(); }

  GPU_INLINE static void score(const uint4 (&keys)[kTiles][kSteps], Tile queries,
                               const float* of_heads, int /*heads*/,
                               float (&totals)[kTiles][MmaTraits::kLaneRows]) {
    const Descriptor heads = Descriptor::of(queries.data);
    float dots[2][kHeadTiles * kLaneSums];
    const auto start = [&](int t) GPU_INLINE_LAMBDA {
      wgmma_begin();
#pragma unroll
      for (int chunk = 0; chunk < kRowChunks; chunk += 2)
        wgmma(dots[t % 2], keys[t][chunk / 2],
              heads + (chunk / kPanelChunks * kPanelBytes + chunk % kPanelChunks * kChunkBytes),
              chunk > 0);
      wgmma_commit();
    };
    start(0);
    float weights[kHeadTiles][kLaneSums];
#pragma unroll
    for (int i = 0; i < kHeadTiles; ++i)
      load_weights<MmaTraits>(of_heads + i * kFragmentRows, weights[i]);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (t + 1 < kTiles) {
        start(t + 1);
        wgmma_wait<1>();
      } else {
        wgmma_wait<0>();
      }
      pin(dots[t % 2]);
      // ptxas 13.0 merges equal instructions on a register, though a wgmma writes it between them.
      const float zero = t < 2 ? 0.0F : -0.0F;
#pragma unroll
      for (int i = 0; i < kHeadTiles; ++i)
        add_heads<MmaTraits>(dots[t % 2] + i * kLaneSums, weights[i], totals[t], zero);
    }
  }
};

void score_wgmma(Stream& stream, const Scoring& s) {
  if (stream.decodes()) return mma_compressor()->score(stream, s);
  score_chunks<WarpgroupScorer>(stream, s, "index/wgmma");
}

}  // namespace
}  // namespace tessera::gpu::indexer

namespace tessera::gpu {

const CompressorKernels* wgmma_compressor() {
  static constexpr CompressorKernels kKernels{indexer::score_wgmma};
  return &kKernels;
}

}  // namespace tessera::gpu
