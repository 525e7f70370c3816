#include "kernels/arch/hip/wmma.cuh"
#include "kernels/device/gpu/peak_rates.cuh"
#include "kernels/device/hip/kernels.h"
#include "kernels/gemm/hip/gemm_tiled.cuh"
#include "kernels/linear_attention/gpu/delta.h"
#include "kernels/moe/gpu/expert_kernels.h"
#include "kernels/sparse_attention/gpu/block_selection.h"
#include "kernels/sparse_attention/gpu/compressor.h"

namespace tessera::gpu {

KernelSet rdna4_kernels() {
  static const ExpertKernels kExperts{.pairwise = moe_pairwise_dot,
                                      .grouped = grouped_tiled<Rdna4>,
                                      .small_tile_tokens = kSmallTileTokens,
                                      .large_tile_tokens = Rdna4::kGemmTokens};
  return with_rdna4_attention({.name = "rdna4",
                               .gemm_decode = gemm_rdna_dot,
                               .gemm_prefill = gemm_tiled<Rdna4>,
                               .experts = &kExperts,
                               .hyper_connections = rdna_hyper_connections(),
                               .compressor = rdna4_compressor(),
                               .delta = rdna4_delta(),
                               .blocks = rdna4_blocks(),
                               .load_f16 = load_mma_peak<Rdna4, float>,
                               .load_int8 = load_mma_peak<Rdna4, int>,
                               .shared_bytes = kRdnaSharedBytes});
}

}  // namespace tessera::gpu
