// How experts differ from the usual gated ones. See HostExpert.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/gemm/gpu/gemm.h"
#include "kernels/moe/ops.h"

namespace tessera::gpu {

struct ExpertForm {
  const float* biases = nullptr;    // [expert, biases_each]
  const int32_t* cached = nullptr;  // MoeExpertsOp::cached
  int biases_each = 0;
  int intermediate_size = 0;
  bool gated = true;

  constexpr bool is_usual() const { return gated && biases == nullptr; }
  // `expert` is the pair's route.
  constexpr const float* biases_of(int pair, int expert) const {
    return biases + static_cast<size_t>(cached != nullptr ? cached[pair] : expert) * biases_each;
  }
};

// A grouped GEMM's plain result for gate and up, with a row for each place.
struct RawHidden {
  Tensor sums;
  bool interleaved = true;            // Or else the gate's columns come first.
  const int32_t* places = nullptr;    // [pair]
  const float* row_scales = nullptr;  // [place]: those of the GEMM's input.
};

// The activation of experts that are not usual, with the bits that the pairwise kernels give.
void finish_hidden(Stream& stream, const ExpertForm& form, Routes routes, const RawHidden& raw,
                   const Output& hidden);
// out += the weighted sum of the down biases of each row's experts.
void add_down_biases(Stream& stream, const ExpertForm& form, Routes routes, Tensor out);

}  // namespace tessera::gpu
