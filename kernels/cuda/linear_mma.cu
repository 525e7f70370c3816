#include "kernels/cuda/kernels.h"
#include "kernels/cuda/mma.cuh"
#include "kernels/gpu/linear_tiled.cuh"

namespace tessera::gpu {

void linear_mma(Queue& queue, const Product& product) { linear_tiled<Mma>(queue, product); }

}  // namespace tessera::gpu
