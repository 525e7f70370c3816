// The kernels for NVIDIA's matrix units.
#pragma once

#include "kernels/gemm/gpu/gemm.h"

namespace tessera::gpu {

struct Attention;

// Ampere and later, in 99 KB of shared memory.
inline constexpr int kSkinnyTokens = 32;

bool try_linear_stream(Queue& queue, const Product& product);  // For one token, if that fits.
void linear_skinny(Queue& queue, const Product& product);
void linear_mma(Queue& queue, const Product& product);
void attend_wide_mma(Queue& queue, const Attention& attention);
void attend_splits_mma(Queue& queue, const Attention& attention);
void attend_selected_mma(Queue& queue, const Attention& attention);
void attend_selected_splits_mma(Queue& queue, const Attention& attention);
double load_mma_f16(Queue& queue);
double load_mma_int8(Queue& queue);

// Hopper.
void linear_wgmma(Queue& queue, const Product& product);
void attend_wide_wgmma(Queue& queue, const Attention& attention);
void attend_wide_wgmma_512(Queue& queue, const Attention& attention);
void attend_selected_wgmma(Queue& queue, const Attention& attention);
double load_wgmma(Queue& queue);

}  // namespace tessera::gpu
