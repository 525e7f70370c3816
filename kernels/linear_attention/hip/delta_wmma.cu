#include "kernels/arch/hip/wmma.cuh"
#include "kernels/linear_attention/gpu/delta_scan.cuh"

namespace tessera::gpu {

const DeltaKernels* rdna3_delta() {
  static const DeltaKernels kKernels{delta::scan<Rdna3>};
  return &kKernels;
}

const DeltaKernels* rdna4_delta() {
  static const DeltaKernels kKernels{delta::scan<Rdna4>};
  return &kKernels;
}

}  // namespace tessera::gpu
