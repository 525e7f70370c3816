#include "kernels/gpu/linear_dot.cuh"
#include "kernels/hip/kernels.h"
#include "kernels/hip/wmma.cuh"

namespace tessera::gpu {

void linear_rdna_dot(Queue& queue, const Product& product) { linear_dot<Rdna>(queue, product); }

}  // namespace tessera::gpu
