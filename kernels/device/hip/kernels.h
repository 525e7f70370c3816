// The kernels for AMD's matrix units. A CUDA test build has them too, on emulated instructions.
#pragma once

#include "kernels/device/gpu/kernel_set.h"

namespace tessera::gpu {

inline constexpr int kRdnaSharedBytes = 64 << 10;

struct Pairwise;

// Decode, on dot products.
void gemm_rdna_dot(Stream& stream, const Gemm& gemm);
bool moe_pairwise_dot(Stream& stream, const Pairwise& moe);
const HcKernels* rdna_hyper_connections();

// Add to a set the attention kernels of its generation.
KernelSet with_rdna3_attention(KernelSet set);
KernelSet with_rdna4_attention(KernelSet set);

KernelSet rdna3_kernels();
KernelSet rdna4_kernels();

}  // namespace tessera::gpu
