// The ops that read a weight matrix: GEMMs of any number of tokens, and the embedding lookup.
#pragma once

#include "kernels/device/types.h"

namespace tessera {

// out = x w^T, or out += x w^T. `out` may stop short, at a multiple of 128 within w's first part.
struct GemmOp {
  static constexpr const char* kName = "gemm";
  Activations x;
  const Matrix& w;
  Tensor out;
  Write write = Write::kStore;
  Normed then;        // If its `x` has data, that is `out`, and RmsNormOp follows. It may be fused.
  int first_row = 0;  // `out` may have only some rows of x: from this multiple of 128 on.
};

// out = activation(x gate^T, x up^T), for x from RmsNormOp or ToActivationsOp and w from
// Device::load_gated()
struct GatedGemmOp {
  static constexpr const char* kName = "gated gemm";
  Activations x;
  const Matrix& w;
  Activations out;
};

// RmsNormOp, then a GemmOp that stores. They are fused where that is faster.
struct NormGemmOp {
  static constexpr const char* kName = "norm, gemm";
  Normed x;
  const Matrix& w;
  Tensor out;
};

// RmsNormOp, then GatedGemmOp. They are fused where that is faster.
struct NormGatedGemmOp {
  static constexpr const char* kName = "norm, gated gemm";
  Normed x;
  const Matrix& w;
  Activations out;
};

// out[r] = scale * table[tokens[r]], where a negative token t stands for chosen[~t]. The table may
// be a shard of the vocabulary, and other tokens then give zeros.
struct EmbedOp {
  static constexpr const char* kName = "embed";
  const Matrix& table;
  const Token* tokens = nullptr;
  const Token* chosen = nullptr;
  float scale = 1;
  Tensor out;
  Token first_token = 0;  // That of the table's first row.
};

}  // namespace tessera
