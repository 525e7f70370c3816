// The input of a GEMM on FP8 matrix instructions.
#pragma once

#include "kernels/gemm/gpu/gemm.h"

namespace tessera::gpu {

// What an E4M3 value counts, beside its row's scale. It keeps a row's L2 norm below 256, so no
// value saturates, and the scales are those that kL2NormBits describes.
inline constexpr float kFp8RowsUnit = 1 << (kL2NormBits - 8);

// Computes the input if it is a deferred norm, and rounds it to E4M3 in the stream's scratch
// memory. Each `half` of the result is two values, in the order of tiles.cuh's quads.
HalfRows fp8_input(Stream& stream, const Gemm& gemm);

}  // namespace tessera::gpu
