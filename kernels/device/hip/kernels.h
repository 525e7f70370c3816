// The kernels for AMD's matrix units. A CUDA test build has them too, on emulated instructions.
#pragma once

#include "kernels/device/gpu/kernel_set.h"

namespace tessera::gpu {

inline constexpr int kRdnaSharedBytes = 64 << 10;
// Up to here a matrix instruction would be mostly padding, so dot products do the work.
inline constexpr int kDotTokens = 8;

void gemm_rdna_dot(Stream& stream, const Gemm& gemm);

// Add to a set the attention kernels of its generation.
KernelSet with_rdna3_attention(KernelSet set);
KernelSet with_rdna4_attention(KernelSet set);

KernelSet rdna3_kernels();
KernelSet rdna4_kernels();

}  // namespace tessera::gpu
