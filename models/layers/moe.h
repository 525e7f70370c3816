// A layer's routed experts, for any family. A shared expert is the family's own dense network.
#pragma once

#include "kernels/moe/ops.h"
#include "models/loading/settings.h"
#include "models/loading/weight_set.h"

namespace tessera {

class Step;

// Router, in terms of weights that need not be loaded yet.
struct RouterWeights {
  const MatrixWeight* matrix = nullptr;  // From WeightSet::float_matrix().
  ExpertScore score = ExpertScore::kSoftmax;
  bool renormalise = true;
  float scale = 1;
  const VectorWeight* bias = nullptr;
  const VectorWeight* expert_scales = nullptr;
  const TableWeight* table = nullptr;
};

struct Mixture {
  RouterWeights router;
  const ExpertWeight* experts = nullptr;
};

// What each format calls the settings of an ExpertShape.
struct ExpertKeys {
  Name count{"expert_count", "num_experts"};
  Name used{"expert_used_count", "num_experts_per_tok"};
  Name hidden{"expert_feed_forward_length", "moe_intermediate_size"};
};

ExpertShape read_expert_shape(const Settings& settings, int width, const ExpertKeys& keys = {});

// `prefix` is like {"blk.3", "model.layers.3.mlp.experts"}. The experts may be stacked or, in
// safetensors, have tensors of their own; stacked gates and up projections may be fused.
const ExpertWeight* read_experts(WeightSet& weights, const Name& prefix, const ExpertShape& shape,
                                 Activation activation = {});

// An input that is already normed.
inline Normed already_normed(Operand x) { return {.room = x}; }

// out = or += the weighted sum of the experts that each row chooses. `out` may be x.x.
void mix_experts(Step& s, const Normed& x, const Mixture& w, Tensor out, Write write);
// The same, where the router has an input of its own.
void mix_experts(Step& s, const Normed& for_router, const Normed& x, const Mixture& w, Tensor out,
                 Write write);

}  // namespace tessera
