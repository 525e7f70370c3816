
#include "kernels/gpu/block_selection.h"
#include "kernels/gpu/ceilings.cuh"
#include "kernels/gpu/compressor.h"
#include "kernels/gpu/delta.h"
#include "kernels/gpu/expert_kernels.h"
#include "kernels/hip/kernels.h"
#include "kernels/hip/linear_tiled.cuh"
#include "kernels/hip/wmma.cuh"

namespace tessera::gpu {

KernelSet rdna3_kernels() {
  static const ExpertKernels kExperts{.grouped = grouped_tiled<Rdna3>,
                                      .narrow_bundle = kNarrowTileTokens,
                                      .wide_bundle = Rdna3::kProductTokens};
  return with_rdna3_attention({.name = "rdna3",
                               .few_tokens = kDotTokens,
                               .linear_few = linear_rdna_dot,
                               .linear_many = linear_tiled<Rdna3>,
                               .experts = &kExperts,
                               .compressor = rdna3_compressor(),
                               .delta = rdna3_delta(),
                               .blocks = rdna3_blocks(),
                               .load_f16 = load_matrix_unit<Rdna3, float>,
                               .load_int8 = load_matrix_unit<Rdna3, int>,
                               .shared_bytes = kRdnaSharedBytes});
}

}  // namespace tessera::gpu
