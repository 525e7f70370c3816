// Launchers of the kernels for NVIDIA's tensor cores.
#pragma once

#include "kernels/gemm/gpu/gemm.h"

namespace tessera::gpu {

struct Attention;

// Ampere and later, in 99 KB of shared memory.
void gemm_decode_mma(Stream& stream, const Gemm& gemm);
void gemm_mma(Stream& stream, const Gemm& gemm);
void attend_prefill_mma(Stream& stream, const Attention& attention);
void attend_splits_mma(Stream& stream, const Attention& attention);
void attend_selected_mma(Stream& stream, const Attention& attention);
void attend_selected_splits_mma(Stream& stream, const Attention& attention);
double load_mma_f16(Stream& stream);
double load_mma_int8(Stream& stream);

// Hopper.
void gemm_decode_wgmma(Stream& stream, const Gemm& gemm);
void gemm_fp8_wgmma(Stream& stream, const Gemm& gemm);
void gemm_wgmma(Stream& stream, const Gemm& gemm);
void attend_prefill_wgmma(Stream& stream, const Attention& attention);
void attend_prefill_wgmma_512(Stream& stream, const Attention& attention);
void attend_selected_wgmma(Stream& stream, const Attention& attention);
void attend_splits_hopper_mma(Stream& stream, const Attention& attention);
void attend_selected_splits_hopper_mma(Stream& stream, const Attention& attention);
double load_wgmma(Stream& stream);

}  // namespace tessera::gpu
