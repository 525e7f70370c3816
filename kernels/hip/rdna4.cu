
#include "kernels/gpu/block_selection.h"
#include "kernels/gpu/ceilings.cuh"
#include "kernels/gpu/compressor.h"
#include "kernels/gpu/delta.h"
#include "kernels/gpu/expert_kernels.h"
#include "kernels/hip/kernels.h"
#include "kernels/hip/linear_tiled.cuh"
#include "kernels/hip/wmma.cuh"

namespace tessera::gpu {

KernelSet rdna4_kernels() {
  static const ExpertKernels kExperts{.grouped = grouped_tiled<Rdna4>,
                                      .narrow_bundle = kNarrowTileTokens,
                                      .wide_bundle = Rdna4::kProductTokens};
  return with_rdna4_attention({.name = "rdna4",
                               .few_tokens = kDotTokens,
                               .linear_few = linear_rdna_dot,
                               .linear_many = linear_tiled<Rdna4>,
                               .experts = &kExperts,
                               .compressor = rdna4_compressor(),
                               .delta = rdna4_delta(),
                               .blocks = rdna4_blocks(),
                               .load_f16 = load_matrix_unit<Rdna4, float>,
                               .load_int8 = load_matrix_unit<Rdna4, int>,
                               .shared_bytes = kRdnaSharedBytes});
}

}  // namespace tessera::gpu
