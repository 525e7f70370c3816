// The activation between an expert's two GEMMs, for every ExpertForm.
#pragma once

#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/moe/gpu/expert_form.h"

namespace tessera::gpu {

// Where the activation of a gate's and an up projection's row `col` goes.
struct HiddenPlace {
  int pair, expert;
  int row, col;  // In Output::gated.
};

// The limit bounds the result, so its rows need no scale.
GPU_INLINE void store_biased(const Output& out, const ExpertForm& form, HiddenPlace at, float2 sums,
                             float x_scale) {
  float value = 0;
  if (at.col < form.intermediate_size) {
    const float* bias = form.biases_of(at.pair, at.expert) + at.col;
    const float2 both = limited(
        {fmaf(sums.x, x_scale, bias[0]), fmaf(sums.y, x_scale, bias[form.intermediate_size])},
        out.activation.limit);
    value = both.x * gate_sigmoid(kBiasedSlope * both.x, Activation::Curve::kSilu) * (both.y + 1);
  }
  out.gated.row(at.row)[at.col] = to_half(value);
  if (at.col == 0) out.gated.row_scales[at.row] = 1;
}

// Each of the two sums gives a column of its own. Output::gain bounds a row's squared L2 norm.
GPU_INLINE void store_ungated(const Output& out, const ExpertForm& form, HiddenPlace at,
                              float2 sums, float x_scale) {
  const int half = form.intermediate_size / 2;
  if (at.col >= half) return;
  const float factor = __fdividef(1.0F / (1 << kL2NormBits), out.gain);
  uint16_t* row = out.gated.row(at.row);
  row[at.col] = to_half(squared_relu(sums.x) * factor);
  row[half + at.col] = to_half(squared_relu(sums.y) * factor);
#pragma unroll 1
  for (int pad = 2 * half + at.col; pad < out.gated.stride; pad += half) row[pad] = 0;
  if (at.col == 0) out.gated.row_scales[at.row] = gated_scale(x_scale, out.gain);
}

// `sums` are in the input's scale.
GPU_INLINE void store_hidden(const Output& out, const ExpertForm& form, HiddenPlace at, float2 sums,
                             float x_scale) {
  if (form.is_usual())
    store_gated(out, at.row, at.col, sums, x_scale);
  else if (form.gated)
    store_biased(out, form, at, sums, x_scale);
  else
    store_ungated(out, form, at, sums, x_scale);
}

}  // namespace tessera::gpu
