// A layer's routed experts (MoE), for any family. A shared expert is the family's own dense FFN.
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
  const VectorWeight* logit_bias = nullptr;
  const VectorWeight* bias = nullptr;
  const VectorWeight* expert_scales = nullptr;
  const TableWeight* table = nullptr;
};

struct Moe {
  RouterWeights router;
  const ExpertWeight* experts = nullptr;
};

// What each format calls the settings of an ExpertShape.
struct ExpertKeys {
  Name count{"expert_count", "num_experts"};
  Name top_k{"expert_used_count", "num_experts_per_tok"};
  Name intermediate_size{"expert_feed_forward_length", "moe_intermediate_size"};
};

ExpertShape read_expert_shape(const Settings& settings, int hidden_size,
                              const ExpertKeys& keys = {});

// A router with sigmoid scores, and a bias on its choice. `prefix` is like
// {"blk.3", "model.layers.3.mlp"}. `renormalises` is for settings that do not say.
RouterWeights read_sigmoid_router(const Settings& settings, WeightSet& weights, const Name& prefix,
                                  const ExpertShape& shape, bool renormalises = true);

// `prefix` is like {"blk.3", "model.layers.3.mlp.experts"}. The experts may be stacked or, in
// safetensors, have tensors of their own; stacked gates and up projections may be fused.
const ExpertWeight* read_experts(WeightSet& weights, const Name& prefix, const ExpertShape& shape,
                                 Activation activation = {}, std::vector<float> biases = {});
// The same for experts without a gate: see HostExpert.
const ExpertWeight* read_ungated_experts(WeightSet& weights, const Name& prefix,
                                         const ExpertShape& shape);

// Some families' names for "gate", "down" and "up", which follow the first Llama's.
const char* numbered_name(std::string_view part);

// An input that is already normed.
inline Normed already_normed(Activations x) { return {.workspace = x}; }

// out = or += the weighted sum of the experts that each row chooses. `out` may be x.x.
void run_moe(Step& s, const Normed& x, const Moe& w, Tensor out, Write write);
// The same, where the router has an input of its own.
void run_moe(Step& s, const Normed& for_router, const Normed& x, const Moe& w, Tensor out,
             Write write);

}  // namespace tessera
