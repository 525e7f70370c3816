#include "kernels/arch/hip/wmma.cuh"
#include "kernels/sparse_attention/gpu/index_tiled.cuh"

namespace tessera::gpu {

const CompressorKernels* rdna3_compressor() {
  static const CompressorKernels kKernels{indexer::score_tiled<Rdna3>};
  return &kKernels;
}

const CompressorKernels* rdna4_compressor() {
  static const CompressorKernels kKernels{indexer::score_tiled<Rdna4>};
  return &kKernels;
}

}  // namespace tessera::gpu
