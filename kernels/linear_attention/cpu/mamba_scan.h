// One token of Mamba-2's scan for one head: S = decay S + step x B^T, and then S C.
#pragma once

#include <span>

#include "kernels/linear_attention/mamba_ops.h"

namespace tessera::cpu {

struct MambaToken {
  std::span<const float> x;
  const float* b;
  const float* c;
  float step, decay;
};

// S and `results` have a row and a value for each column of x.
using MambaScan = void (*)(float* memory, const MambaToken& token, float* results);

MambaScan simd_mamba_scan();

}  // namespace tessera::cpu
