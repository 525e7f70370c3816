// Llama, and the families that share its layer: those of layer.h, between an embedding and a norm.
#include <algorithm>

#include "models/family.h"
#include "models/llama/layer.h"
#include "weights/file.h"

namespace tessera {
namespace {

using llama::Variant;

bool any_layer_slides(const Settings& settings, int layers) {
  if (const Name types{"", "layer_types"}; settings.has(types))
    return std::ranges::any_of(settings.texts(types),
                               [](const std::string& type) { return type != "full_attention"; });
  if (settings.format() == FileFormat::kGguf || settings.architecture() == "mistral") return true;
  return settings.flag({"", "use_sliding_window"}, false) &&
         settings.count({"", "max_window_layers"}, 0) < layers;
}

// Settings under which the layer's formulas are not the model's.
void refuse_other_layers(const Settings& settings, int layers, int context) {
  if (const Name causal{"attention.causal", "is_causal"}; !settings.flag(causal, true))
    settings.reject(causal, "is false: this model does not generate text");
  const Name window{"attention.sliding_window", "sliding_window"};
  const int tokens = settings.count(window, 0);
  if (tokens > 0 && tokens < context && any_layer_slides(settings, layers))
    settings.reject(window, fmt::format("is {}, and sliding windows are not supported", tokens));
}

class Llama final : public Family {
 public:
  Llama(const Settings& settings, WeightSet& weights, const Variant& variant) {
    const llama::Reader read(settings, weights, variant);
    shape_ = read.describe();
    refuse_other_layers(settings, read.layers(), shape_.context);
    const int width = shape_.hidden_size;
    const Name embedding{"token_embd.weight", "model.embed_tokens.weight"};
    shape_.vocab = weights.rows_of(embedding);
    embedding_ = weights.token_matrix(width, {embedding, shape_.vocab});
    for (int index = 0; index < read.layers(); ++index) {
      weights.begin_layer(index);
      layers_.push_back(
          read.layer({fmt::format("blk.{}", index), fmt::format("model.layers.{}", index)}, width));
    }
    shape_.layers.resize(layers_.size());
    output_norm_ = read.norm({"output_norm.weight", "model.norm.weight"}, width);
    output_ = read_output(settings, weights, embedding, *embedding_,
                          settings.format() == FileFormat::kGguf);
  }

  const ModelShape& shape() const override { return shape_; }
  TokenTables token_tables() const override { return {embedding_, output_}; }

  Tensor embed(Step& s) const override { return s.embed(*embedding_); }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const llama::Layer& w = layers_[index];
    return w.run(s, s.project(s.rms_norm(x, w.attention_norm), *w.qkv), x);
  }

  Tensor logits(Step& s, Tensor x) const override {
    return s.logits(s.rms_norm(x, output_norm_), *output_);
  }

 private:
  ModelShape shape_;
  const MatrixWeight* embedding_ = nullptr;
  std::vector<llama::Layer> layers_;
  NormWeight output_norm_;
  const MatrixWeight* output_ = nullptr;
};

}  // namespace

std::unique_ptr<Family> read_llama(const Settings& settings, WeightSet& weights) {
  const Variant variant{.family = "llama", .pairs = llama::rope_pairs(settings)};
  return std::make_unique<Llama>(settings, weights, variant);
}

std::unique_ptr<Family> read_qwen2(const Settings& settings, WeightSet& weights) {
  return std::make_unique<Llama>(settings, weights, Variant{.family = "qwen2", .qkv_bias = true});
}

std::unique_ptr<Family> read_qwen3(const Settings& settings, WeightSet& weights) {
  const Variant qwen3{.family = "qwen3", .head_norms = true, .head_size = 128};
  return std::make_unique<Llama>(settings, weights, qwen3);
}

std::unique_ptr<Family> read_qwen3moe(const Settings& settings, WeightSet& weights) {
  const Variant qwen3moe{.family = "qwen3moe", .head_norms = true, .experts = true};
  return std::make_unique<Llama>(settings, weights, qwen3moe);
}

}  // namespace tessera
