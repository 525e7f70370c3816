#include "kernels/moe/gpu/expert_pairwise.cuh"

namespace tessera::gpu {

bool moe_pairwise_scalar(Stream& stream, const Pairwise& p) {
  stream.note("experts/pairwise-scalar");
  return launch_pairwise<FloatDots>(stream, p);
}

}  // namespace tessera::gpu
