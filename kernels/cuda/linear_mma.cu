#include "kernels/cuda/expert_kernels.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/mma.cuh"
#include "kernels/gpu/ceilings.cuh"
#include "kernels/gpu/linear_tiled.cuh"

namespace tessera::gpu {

void linear_mma(Queue& queue, const Product& product) { linear_tiled<Mma>(queue, product); }

void grouped_mma(Queue& queue, const Product& product, const Grouping& groups) {
  static_assert(kWideBundle == Mma::kProductTokens);
  grouped_tiled<Mma>(queue, product, groups);
}

double load_mma_f16(Queue& queue) { return load_matrix_unit<Mma, float>(queue); }
double load_mma_int8(Queue& queue) { return load_matrix_unit<Mma, int>(queue); }

}  // namespace tessera::gpu
