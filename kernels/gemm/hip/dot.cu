#include "kernels/arch/hip/wmma.cuh"
#include "kernels/device/hip/kernels.h"
#include "kernels/gemm/gpu/gemm_dot.cuh"

namespace tessera::gpu {

void linear_rdna_dot(Queue& queue, const Product& product) { linear_dot<Rdna>(queue, product); }

}  // namespace tessera::gpu
