// Writes a row of a foreign format in the nearest tensor type. kernels/quant/blocks.h has the
// layouts.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/quant/tensor_type.h"

namespace tessera::repack {

float e8m0_to_float(uint8_t byte);

// For values that no type holds exactly: Q8_0, or F16 if a row is not whole blocks.
TensorType type_for_floats(int64_t cols);
void write_floats(TensorType type, std::span<const float> values, uint8_t* out);

// One block of 32 weights, each scale * (code - zero). `type` is Q4_0, Q4_1 or Q8_0, and the
// differences must be in its range. Q4_1 takes any zero, and rounds scale * zero to f16.
void write_integers(TensorType type, const uint8_t* codes, int zero, float scale, uint8_t* out);

// One block of kFp8Type.
void write_fp8(const uint8_t* codes, float scale, uint8_t* out);

// One block, from 32 E2M1 codes.
void write_mxfp4(const uint8_t* codes, uint8_t exponent, uint8_t* out);

// One block, from 64 codes that stand for code - 1, and the two bytes of an f16 scale.
void write_q2_0(const uint8_t* codes, const uint8_t* scale, uint8_t* out);

// NVFP4: E2M1 codes, an E4M3 scale for each 16, and a scale for the whole tensor. Q6_K is the
// smallest type that has both E2M1's levels and a scale for each 16.
inline constexpr int kNvfp4Group = 16;
TensorType type_for_nvfp4(int64_t cols);
void write_nvfp4(std::span<const uint8_t> codes, const uint8_t* scales, float global, uint8_t* out);

}  // namespace tessera::repack
