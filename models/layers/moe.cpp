#include "models/layers/moe.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "kernels/collective/rank_group.h"
#include "models/layers/decoder.h"
#include "models/layers/split_moe.h"
#include "models/step/step.h"

namespace tessera {
namespace {

Name stacked_name(const Name& prefix, const char* part) {
  return {fmt::format("{}.ffn_{}_exps.weight", prefix.gguf, part),
          fmt::format("{}.{}_proj", prefix.safetensors, part)};
}

// One of the three matrices of every expert.
std::vector<HostMatrix> read_part(WeightSet& weights, const Name& prefix, const char* part,
                                  int count, int rows, int cols) {
  const bool numbered = weights.has({"", prefix.safetensors + ".0.w1.weight"});
  const std::string stem = numbered ? numbered_name(part) : fmt::format("{}_proj", part);
  const auto own_name = [&](int expert) {
    return Name{"", fmt::format("{}.{}.{}.weight", prefix.safetensors, expert, stem)};
  };
  const bool separate = weights.has(own_name(0));
  const HostMatrix all =
      separate ? HostMatrix{} : weights.take(stacked_name(prefix, part), {count, rows, cols});
  std::vector<HostMatrix> matrices(count);
  for (int expert = 0; expert < count; ++expert)
    matrices[expert] = separate ? weights.take(own_name(expert), {rows, cols})
                                : some_rows(all, expert * rows, rows);
  return matrices;
}

Router on_device(const RouterWeights& w, const Step& s) {
  return {.matrix = w.matrix->loaded.get(),
          .score = w.score,
          .renormalise = w.renormalise,
          .scale = w.scale,
          .bias = address_of(w.bias),
          .expert_scales = address_of(w.expert_scales),
          .table = address_of(w.table),
          .tokens = s.tokens(),
          .chosen = s.chosen(),
          .logit_bias = address_of(w.logit_bias)};
}

}  // namespace

ExpertShape read_expert_shape(const Settings& settings, int hidden_size, const ExpertKeys& keys) {
  const Name local{"", "num_local_experts"};  // As transformers saves every family's count.
  const Name& count = settings.has(local) ? local : keys.count;
  const ExpertShape shape{.count = settings.size(count),
                          .top_k = settings.size(keys.top_k),
                          .hidden_size = hidden_size,
                          .intermediate_size = settings.size(keys.intermediate_size)};
  const auto limit = [&](const Name& key, int value, int most) {
    if (value > most)
      settings.reject(key, fmt::format("is {}, and can be at most {}", value, most));
  };
  limit(count, shape.count, kMaxExperts);
  limit(keys.top_k, shape.top_k, std::min(shape.count, kMaxTopK));
  limit(keys.intermediate_size, shape.intermediate_size, 1 << 20);
  return shape;
}

const char* numbered_name(std::string_view part) {
  return part == "gate" ? "w1" : part == "down" ? "w2" : "w3";
}

RouterWeights read_sigmoid_router(const Settings& settings, WeightSet& weights, const Name& prefix,
                                  const ExpertShape& shape, bool renormalises) {
  constexpr int kSigmoidId = 2;
  if (const Name score{"expert_gating_func", ""}; settings.count(score, kSigmoidId) != kSigmoidId)
    settings.reject(score, "is not the sigmoid, which alone is supported");
  if (const Name groups{"expert_group_count", "n_group"}; settings.count(groups, 1) > 1)
    settings.reject(groups, "asks for routing by groups of experts, which is not supported");
  Name bias = within(prefix, "exp_probs_b.bias", "gate.e_score_correction_bias");
  for (const char* other : {"e_score_correction_bias", "expert_bias"})
    if (const Name own = within(prefix, "", other); weights.has(own)) bias = own;
  const Name matrix = within(prefix, "ffn_gate_inp.weight", "gate.weight");
  return {.matrix = weights.float_matrix(shape.hidden_size, {{matrix, shape.count}}),
          .score = ExpertScore::kSigmoid,
          .renormalise = settings.flag({"expert_weights_norm", "norm_topk_prob"}, renormalises),
          .scale = static_cast<float>(
              settings.positive({"expert_weights_scale", "routed_scaling_factor"}, 1)),
          .bias = settings.flag({"", "use_expert_bias"}, true) ? weights.array(bias, {shape.count})
                                                               : nullptr};
}

const ExpertWeight* read_experts(WeightSet& weights, const Name& prefix, const ExpertShape& shape,
                                 Activation activation, std::vector<float> biases) {
  const auto read = [&](const char* part, int rows, int cols) {
    return read_part(weights, prefix, part, shape.count, rows, cols);
  };
  const int intermediate = shape.intermediate_size;
  const bool fused = weights.has(stacked_name(prefix, "gate_up"));
  const auto gates = fused ? read("gate_up", 2 * intermediate, shape.hidden_size)
                           : read("gate", intermediate, shape.hidden_size);
  const auto ups = fused ? gates : read("up", intermediate, shape.hidden_size);
  const auto downs = read("down", shape.hidden_size, intermediate);
  std::vector<HostExpert> experts(shape.count);
  for (int i = 0; i < shape.count; ++i)
    experts[i] = {some_rows(gates[i], 0, intermediate),
                  some_rows(ups[i], fused ? intermediate : 0, intermediate), downs[i]};
  return weights.experts(std::move(experts), shape.top_k, activation, std::move(biases));
}

const ExpertWeight* read_ungated_experts(WeightSet& weights, const Name& prefix,
                                         const ExpertShape& shape) {
  const int width = shape.intermediate_size;
  const auto ups = read_part(weights, prefix, "up", shape.count, width, shape.hidden_size);
  const auto downs = read_part(weights, prefix, "down", shape.count, shape.hidden_size, width);
  std::vector<HostExpert> experts(shape.count);
  for (int i = 0; i < shape.count; ++i)
    experts[i] = {some_rows(ups[i], 0, width / 2), some_rows(ups[i], width / 2, width / 2),
                  downs[i]};
  return weights.experts(std::move(experts), shape.top_k, {});
}

void run_moe(Step& s, const Normed& x, const Moe& w, Tensor out, Write write) {
  run_moe(s, x, x, w, out, write);
}

void run_moe(Step& s, const Normed& for_router, const Normed& x, const Moe& w, Tensor out,
             Write write) {
  Device& device = s.device();
  MoeOp op{for_router, on_device(w.router, s), x, *w.experts->loaded, out, write};
  if (w.experts->remote) return s.remote_experts()->run(op, *w.experts->remote, s.phase());
  if (!w.experts->is_shard()) return device.run(op);
  op.out = s.rank()->scratch(out.rows, out.cols);
  op.write = Write::kStore;
  device.run(op);
  s.rank()->all_reduce(out, write, s.phase());
}

}  // namespace tessera
