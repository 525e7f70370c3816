// RMSNorm, and the other ops that treat each token's row by itself.
#pragma once

#include <cstdint>

#include "kernels/device/types.h"

namespace tessera {

// Computes x.workspace, and x.x too if x.from has a branch.
struct RmsNormOp {
  static constexpr const char* kName = "rms_norm";
  Normed x;
};

// `out` may be the branch.
struct AddNormedOp {
  static constexpr const char* kName = "add_normed";
  Residual sum;
  Tensor out;
};

// Adds `bias` to each row of x.
struct AddBiasOp {
  static constexpr const char* kName = "add_bias";
  Tensor x;
  const float* bias = nullptr;
};

struct ActivateOp {
  static constexpr const char* kName = "activate";
  Tensor gate;
  Slice up;
  Activation activation;
  Activations out;
};

// out = max(x, 0)^2
struct SquaredReluOp {
  static constexpr const char* kName = "squared_relu";
  Tensor x;
  Activations out;
};

// x *= sigmoid(gates), which have a column for each of x's, or one for all.
struct GateOp {
  static constexpr const char* kName = "gate";
  Activations x;
  Slice gates;
};

// x = cap * tanh(x / cap)
struct SoftCapOp {
  static constexpr const char* kName = "soft_cap";
  Tensor x;
  float cap = 0;
};

// out[r] = x[rows[r]]
struct GatherRowsOp {
  static constexpr const char* kName = "gather_rows";
  Tensor x;
  const int32_t* rows = nullptr;
  Tensor out;
};

struct ToActivationsOp {
  static constexpr const char* kName = "to_activations";
  Tensor x;
  Activations out;
};

struct FromActivationsOp {
  static constexpr const char* kName = "from_activations";
  Activations x;
  Tensor out;
};

}  // namespace tessera
