// Gemma 4's text model. With N for RMSNorm, N0 for one without a weight and D for the hidden size:
//
//   x = sqrt(D) E[token]
//   h = N(x);  x += N(Wo attention(rope N(Wq h), rope N(Wk h), N0(Wv h)))   scores are not scaled
//   h = N(x);  x += N(Wdown (gelu(Wgate h) * Wup h))
//              x += N(Wout (gelu(Wgate' x) * e[layer]))                     E4B only
//              x *= the layer's scale
//   logits = cap tanh(E N(x) / cap)
//
// Most layers have a sliding window, and every sixth is global. In larger models the global ones
// have no Wv, and use Wk h as values. In E4B the last layers share an earlier layer's KV cache.
#include <cmath>
#include <numbers>
#include <utility>

#include "models/family.h"
#include "models/gemma4/weights.h"

namespace tessera {
namespace gemma4 {
namespace {

float root(int size) { return std::sqrt(static_cast<float>(size)); }

// e[layer] = (sqrt(d) T[token][layer] + N((P x)[layer] / sqrt(D))) / sqrt(2), d wide
void embed_for_layers(Step& s, const LayerEmbeddings& w, Tensor x) {
  const auto row_per_layer = [&](Tensor all) {
    return Tensor{all.data, all.rows * (all.cols / w.hidden_size), w.hidden_size};
  };
  const Tensor e = s.carried(w.values);
  const Tensor own = s.embed(*w.table, root(w.hidden_size), s.new_branch(e.cols));
  const Tensor projected = s.project(x, *w.projection);
  s.add_normed(row_per_layer(own), row_per_layer(projected), w.norm,
               1 / std::numbers::sqrt2_v<float>, row_per_layer(e));
}

// N(dense) + N(experts(N(x))), where the router reads N0(x) s / sqrt(D).
Tensor add_experts(Step& s, const ExpertWeights& w, Tensor x, Tensor dense, Tensor out) {
  const Tensor mixed = s.new_projection(x.cols);
  run_moe(s, s.rms_norm(x, w.router_norm), s.rms_norm(x, w.norm), w.moe, mixed, Write::kStore);
  const Normed normed = s.rms_norm(dense, w.dense_post_norm);
  s.device().run(RmsNormOp{normed});
  s.device().run(FromActivationsOp{normed.workspace, dense});
  return s.add_normed(dense, mixed, w.post_norm, 1, out);
}

class Gemma4 final : public Family {
 public:
  explicit Gemma4(Model model) : model_(std::move(model)) {}

  const ModelShape& shape() const override { return model_.shape; }

  Tensor embed(Step& s) const override {
    const Tensor x = s.embed(*model_.embedding, root(shape().hidden_size));
    if (model_.layer_embeddings) embed_for_layers(s, *model_.layer_embeddings, x);
    return x;
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const auto& [attention, ffn, injection, scale] = model_.layers[index];
    const Tensor qkv = s.project(s.rms_norm(x, attention.norm), *attention.qkv);
    const Activations heads = s.rotate_and_attend(qkv, attention.heads, {.scale = 1});
    if (!s.output_is_needed()) return x;
    const Tensor attended = s.project(heads, *attention.out);
    x = s.needed_rows(s.add_normed(x, attended, attention.post_norm));

    Tensor y = s.project(s.gated_linear(s.rms_norm(x, ffn.norm), *ffn.gate_up), *ffn.down);
    if (ffn.experts) y = add_experts(s, *ffn.experts, x, y, s.tensor(model_.expert_sum, x.cols));
    if (!injection) return s.add_normed(x, y, ffn.post_norm, scale);
    x = s.add_normed(x, y, ffn.post_norm);

    const Tensor gate = s.project(x, *injection->gate);
    const Slice e = columns(s.carried(injection->embeddings), index * gate.cols, gate.cols);
    const Tensor injected = s.project(s.activate(gate, e, kGelu), *injection->out);
    return s.add_normed(x, injected, injection->post_norm, scale);
  }

  Tensor logits(Step& s, Tensor x) const override {
    const Tensor logits = s.logits(s.rms_norm(x, model_.output_norm), *model_.output);
    return model_.logit_cap ? s.soft_cap(logits, *model_.logit_cap) : logits;
  }

 private:
  Model model_;
};

}  // namespace
}  // namespace gemma4

std::unique_ptr<Family> read_gemma4(const Settings& settings, WeightSet& weights) {
  return std::make_unique<gemma4::Gemma4>(gemma4::read_model(settings, weights));
}

}  // namespace tessera
