#include "kernels/arch/hip/wmma.cuh"
#include "kernels/device/hip/kernels.h"
#include "kernels/gemm/gpu/gemm_dot.cuh"

namespace tessera::gpu {

void gemm_rdna_dot(Stream& stream, const Gemm& gemm) { gemm_dot<Rdna>(stream, gemm); }

}  // namespace tessera::gpu
