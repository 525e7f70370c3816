#include "models/drafters/transitions.h"

#include <algorithm>

#include "models/drafters/vocabulary.h"
#include "weights/file.h"

namespace tessera {

Transitions::Transitions(const Settings& settings, WeightSet& weights, int successors,
                         ModelShape& shape) {
  const std::string root = drafter_root(weights);
  const auto read_tables = [&](const Name& before, const Name& after) {
    rank_ =
        static_cast<int>(weights.shape_of(before).empty() ? 1 : weights.shape_of(before).back());
    predecessors_ = weights.resident(weights.token_matrix(rank_, {before, shape.vocab}));
    successors_ = weights.resident(weights.token_matrix(rank_, {after, successors}));
    previous_ = shape.add_tensor_workspace(rank_);
    shape.activation_width = std::max(shape.activation_width, rank_);
  };
  const auto selector = [&](const std::string& gguf, const std::string& safetensors) {
    const Name name{"selector_" + gguf + ".weight", root + "candidate_selector." + safetensors};
    return weights.has(name) ? name : Name{name.gguf, name.safetensors + ".weight"};
  };
  const auto markov = [&](const std::string& name) {
    return Name{name + ".weight", root + "markov_head." + name + ".weight"};
  };
  if (const Name gate = selector("hidden", "hidden_projection"); weights.has(gate)) {
    read_tables(selector("predecessor", "predecessor_codebook"),
                selector("successor", "successor_codebook"));
    gate_ = weights.matrix(shape.hidden_size, {{gate, rank_}});
    candidates_ = settings.size({"selector_top_k", "selector_top_k"});
    gates_ = shape.add_tensor_workspace(rank_);
  } else if (weights.has(markov("markov_w1"))) {
    const Name type{"", "markov_head_type"};
    if (const std::string name = settings.text(type, "vanilla"); name != "vanilla")
      settings.reject(type, fmt::format("is {}, and only vanilla is supported", quote(name)));
    read_tables(markov("markov_w1"), markov("markov_w2"));
  }
  // DSpark's estimate of acceptance. The scheduler measures that instead.
  weights.skip_all({"conf_proj.", root + "confidence_head."});
}

void Transitions::prepare(Step& s, Tensor x, const NormWeight& norm, Tensor logits) const {
  if (!selects()) return;
  s.project(s.rms_norm(x, norm), *gate_, s.tensor(gates_, rank_));
  if (candidates_ < logits.cols) s.device().run(KeepTopLogitsOp{logits, candidates_});
}

void Transitions::add_scores(Step& s, Tensor logits, int first) const {
  if (rank_ == 0) return;
  Device& device = s.device();
  const Tensor previous = some_rows(s.tensor(previous_, rank_), 0, logits.rows);
  device.run(EmbedOp{*predecessors_->loaded, s.tokens() + first, s.chosen(), 1, previous});
  if (selects())
    device.run(MultiplyOp{previous, some_rows(s.tensor(gates_, rank_), first, logits.rows).data});
  const Activations input = s.new_activations(logits.rows, rank_);
  device.run(ToActivationsOp{previous, input});
  s.add_projection(logits, input, *successors_);
}

}  // namespace tessera
