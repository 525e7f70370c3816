#include "kernels/arch/hip/wmma.cuh"
#include "kernels/device/gpu/peak_rates.cuh"
#include "kernels/device/hip/kernels.h"
#include "kernels/gemm/hip/gemm_tiled.cuh"
#include "kernels/linear_attention/gpu/delta.h"
#include "kernels/moe/gpu/expert_kernels.h"
#include "kernels/sparse_attention/gpu/block_selection.h"
#include "kernels/sparse_attention/gpu/compressor.h"

namespace tessera::gpu {

KernelSet rdna3_kernels() {
  static const ExpertKernels kExperts{.pairwise = moe_pairwise_dot,
                                      .grouped = grouped_tiled<Rdna3>,
                                      .small_tile_tokens = kSmallTileTokens,
                                      .large_tile_tokens = Rdna3::kGemmTokens};
  return with_rdna3_attention({.name = "rdna3",
                               .gemm_decode = gemm_rdna_dot,
                               .gemm_prefill = gemm_tiled<Rdna3>,
                               .experts = &kExperts,
                               .hyper_connections = rdna_hyper_connections(),
                               .compressor = rdna3_compressor(),
                               .delta = rdna3_delta(),
                               .blocks = rdna3_blocks(),
                               .load_f16 = load_mma_peak<Rdna3, float>,
                               .load_int8 = load_mma_peak<Rdna3, int>,
                               .shared_bytes = kRdnaSharedBytes});
}

}  // namespace tessera::gpu
