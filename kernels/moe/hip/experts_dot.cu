#include "kernels/device/hip/kernels.h"
#include "kernels/gemm/hip/half_dots.cuh"
#include "kernels/moe/gpu/expert_pairwise.cuh"

namespace tessera::gpu {

bool moe_pairwise_dot(Stream& stream, const Pairwise& p) {
  stream.note("experts/pairwise-dot");
  return launch_pairwise<HalfDots>(stream, p);
}

}  // namespace tessera::gpu
