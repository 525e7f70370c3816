// Gemma 4's text model. With N for RMSNorm and D for the hidden size:
//
//   x = sqrt(D) E[token]
//   the layers of layer.h
//   logits = cap tanh(E N(x) / cap)
//
// Most layers have a sliding window, and every sixth is global. In larger models the global ones
// have no Wv, and use Wk h as values. In E4B the last layers share an earlier layer's KV cache.
#include "models/gemma4/family.h"

#include <cmath>
#include <numbers>
#include <utility>

#include "models/gemma4/assistant.h"
#include "models/gemma4/layer.h"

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

class Gemma4 final : public Family {
 public:
  explicit Gemma4(Model model) : model_(std::move(model)) {}

  const ModelShape& shape() const override { return model_.shape; }
  NormWeight output_norm() const override { return model_.output_norm; }
  TokenTables token_tables() const override {
    return {model_.embedding, model_.output, root(shape().hidden_size)};
  }

  Tensor embed(Step& s) const override {
    const Tensor x = s.embed(*model_.embedding, root(shape().hidden_size));
    if (model_.layer_embeddings) embed_for_layers(s, *model_.layer_embeddings, x);
    return x;
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    return run_layer(s, model_, index, x);
  }

  Tensor logits(Step& s, Tensor x) const override {
    const Tensor logits = s.logits(s.rms_norm(x, model_.output_norm), *model_.output);
    return model_.logit_cap ? s.soft_cap(logits, *model_.logit_cap) : logits;
  }

  std::unique_ptr<Family> read_mtp_head(const Settings& settings,
                                        WeightSet& weights) const override {
    return read_assistant(settings, weights, model_, token_tables());
  }

 private:
  Model model_;
};

}  // namespace

std::unique_ptr<Family> make_family(Model model) {
  return std::make_unique<Gemma4>(std::move(model));
}

}  // namespace gemma4

std::unique_ptr<Family> read_gemma4(const Settings& settings, WeightSet& weights) {
  return gemma4::make_family(gemma4::read_model(settings, weights));
}

}  // namespace tessera
