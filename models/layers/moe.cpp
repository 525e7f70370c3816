#include "models/layers/moe.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "models/layers/split_moe.h"
#include "models/step/step.h"

namespace tessera {
namespace {

Name stacked_name(const Name& prefix, const char* part) {
  return {fmt::format("{}.ffn_{}_exps.weight", prefix.gguf, part),
          fmt::format("{}.{}_proj", prefix.safetensors, part)};
}

// DeepSeek's, after the first Llama's.
const char* numbered_name(std::string_view part) {
  return part == "gate" ? "w1" : part == "down" ? "w2" : "w3";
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
          .chosen = s.chosen()};
}

}  // namespace

ExpertShape read_expert_shape(const Settings& settings, int width, const ExpertKeys& keys) {
  const Name local{"", "num_local_experts"};  // As transformers saves every family's count.
  const Name& count = settings.has(local) ? local : keys.count;
  const ExpertShape shape{.count = settings.size(count),
                          .used = settings.size(keys.used),
                          .width = width,
                          .hidden = settings.size(keys.hidden)};
  const auto limit = [&](const Name& key, int value, int most) {
    if (value > most)
      settings.reject(key, fmt::format("is {}, and can be at most {}", value, most));
  };
  limit(count, shape.count, kMostExperts);
  limit(keys.used, shape.used, std::min(shape.count, kMostUsedExperts));
  limit(keys.hidden, shape.hidden, 1 << 20);
  return shape;
}

const ExpertWeight* read_experts(WeightSet& weights, const Name& prefix, const ExpertShape& shape,
                                 Activation activation) {
  const auto read = [&](const char* part, int rows, int cols) {
    return read_part(weights, prefix, part, shape.count, rows, cols);
  };
  const int hidden = shape.hidden;
  const bool fused = weights.has(stacked_name(prefix, "gate_up"));
  const auto gates =
      fused ? read("gate_up", 2 * hidden, shape.width) : read("gate", hidden, shape.width);
  const auto ups = fused ? gates : read("up", hidden, shape.width);
  const auto downs = read("down", shape.width, hidden);
  std::vector<HostExpert> experts(shape.count);
  for (int i = 0; i < shape.count; ++i)
    experts[i] = {some_rows(gates[i], 0, hidden), some_rows(ups[i], fused ? hidden : 0, hidden),
                  downs[i]};
  return weights.experts(std::move(experts), shape.used, activation);
}

void mix_experts(Step& s, const Normed& x, const Mixture& w, Tensor out, Write write) {
  mix_experts(s, x, x, w, out, write);
}

void mix_experts(Step& s, const Normed& for_router, const Normed& x, const Mixture& w, Tensor out,
                 Write write) {
  Device& device = s.device();
  const MoeOp op{for_router, on_device(w.router, s), x, *w.experts->loaded, out, write};
  if (w.experts->remote)
    s.remote_experts()->run(op, *w.experts->remote);
  else
    device.run(op);
}

}  // namespace tessera
