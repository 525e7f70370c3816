#include "kernels/arch/cuda/mma.cuh"
#include "kernels/linear_attention/gpu/delta_scan.cuh"

namespace tessera::gpu {

const DeltaKernels* mma_delta() {
  static constexpr DeltaKernels kKernels{delta::scan<Mma>};
  return &kKernels;
}

}  // namespace tessera::gpu
