// Mixture of experts (MoE): each row chooses a few of many gated feed-forward networks.
//
// Routing stays on the device, and every chosen expert is computed. An op's input is a Normed with
// no `from`. If its `x` has no data, its `workspace` already holds the input.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/device/types.h"

namespace tessera {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxTopK = 32;
inline constexpr float kMinScoreSum = 1e-20F;  // Added to a sum of scores, which may be zero.

struct ExpertShape {
  int count = 0;
  int top_k = 0;              // Experts that each row uses.
  int hidden_size = 0;        // Of the input and the result.
  int intermediate_size = 0;  // Within one expert.

  constexpr size_t biases_each() const { return size_t{2} * intermediate_size + hidden_size; }
};

// down activation(gate x, up x). The three may differ in type, but not from expert to expert.
// Nemotron's experts have no gate: they are down max(up x, 0)^2. The two halves of their up
// projection's rows are given as `gate` and `up`, so that they load and move like any others.
struct HostExpert {
  HostMatrix gate, up, down;
  // In host memory, for all of a layer's experts or none: gate's, then up's, then down's. Experts
  // with biases are gpt-oss's, whose activation differs too. For g and u within Activation::limit,
  // which is at most kMaxBiasedLimit, it is g * sigmoid(kBiasedSlope * g) * (u + 1).
  const float* biases = nullptr;

  bool is_gated() const { return down.cols != 2 * gate.rows; }
};

inline constexpr float kBiasedSlope = 1.702F;
inline constexpr float kMaxBiasedLimit = 128;  // So that the activation's result fits f16.

// One layer's experts, in a device's own layout.
class Experts {
 public:
  explicit Experts(ExpertShape shape) : shape_(shape) {}
  virtual ~Experts() = default;

  const ExpertShape& shape() const { return shape_; }
  virtual size_t bytes() const = 0;

 private:
  ExpertShape shape_;
};

enum class ExpertScore : uint8_t { kSoftmax, kSqrtSoftplus, kSigmoid };

// How a row chooses its experts:
//   1. s = score(x matrix^T + logit_bias), over all experts
//   2. the chosen are its token's row of `table`, or else those with the largest s + bias, from
//      the largest down and the lowest index on a tie
//   3. weight = scale * expert_scales[e] * s[e], over the sum of the chosen s if `renormalise`
// Logits that are not finite give valid choices, with weights that need not be finite.
struct Router {
  const Matrix* matrix = nullptr;  // Of floats, so that the input is not quantised for it.
  ExpertScore score = ExpertScore::kSoftmax;
  bool renormalise = true;
  float scale = 1;
  const float* bias = nullptr;           // Optional [count].
  const float* expert_scales = nullptr;  // Optional [count].
  const int32_t* table = nullptr;        // Optional [vocab, top_k]. A row may repeat an expert.
  const Token* tokens = nullptr;         // With `table`: as EmbedOp takes them.
  const Token* chosen = nullptr;
  const float* logit_bias = nullptr;  // Optional [count].
};

// Both arrays are [rows, top_k].
struct Routes {
  int32_t* experts = nullptr;
  float* weights = nullptr;
  int rows = 0;
  int top_k = 0;
};

struct MoeRouteOp {
  static constexpr const char* kName = "moe route";
  Normed x;
  Router router;
  Routes out;
};

// out[r] = or += the sum of weights[r, i] * expert[r, i](x[r]), in a fixed order. `out` may be x.x.
struct MoeExpertsOp {
  static constexpr const char* kName = "moe experts";
  Normed x;
  const Experts& experts;
  Routes routes;
  Tensor out;
  Write write = Write::kStore;
  // On a GPU, if `routes` name the slots of an expert cache: the experts in them, for their biases.
  const int32_t* cached = nullptr;
};

// MoeRouteOp and then MoeExpertsOp, in fewer kernels where that is faster. The two inputs are the
// same if their workspaces are.
struct MoeOp {
  static constexpr const char* kName = "moe";
  Normed for_router;
  Router router;
  Normed x;
  const Experts& experts;
  Tensor out;
  Write write = Write::kStore;
};

// Throws unless the experts are alike, and within the limits above.
ExpertShape shape_of(std::span<const HostExpert> experts, int top_k);

// The larger of each size.
ExpertShape covering(const ExpertShape& a, const ExpertShape& b);

}  // namespace tessera
