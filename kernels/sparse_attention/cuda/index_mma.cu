#include "kernels/arch/cuda/mma.cuh"
#include "kernels/sparse_attention/gpu/index_tiled.cuh"

namespace tessera::gpu {

const CompressorKernels* mma_compressor() {
  static constexpr CompressorKernels kKernels{indexer::score_tiled<Mma>};
  return &kKernels;
}

}  // namespace tessera::gpu
