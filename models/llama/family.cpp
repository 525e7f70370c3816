// Llama, and the families that share its layer: those of layer.h, between an embedding and a norm.
#include <algorithm>

#include "models/layers/decoder.h"
#include "models/llama/layer.h"
#include "weights/file.h"

namespace tessera {
namespace {

using llama::Variant;

bool slides(const Settings& settings, int layer) {
  if (const std::optional<bool> listed = has_window(settings, layer)) return *listed;
  const std::string& architecture = settings.architecture();
  if (settings.format() == FileFormat::kGguf || architecture.starts_with("mi") ||
      architecture == "phi3")
    return true;
  return settings.flag({"", "use_sliding_window"}, false) &&
         layer >= settings.count({"", "max_window_layers"}, 0);
}

// Ministral 3 scales its queries by 1 + beta log(1 + floor(position / original context)), which no
// op does. That is 1 within the original context.
int exact_context(const Settings& settings, int context) {
  for (const std::string section : {"rope_parameters.", "rope_scaling."})
    if (settings.has({"attention.temperature_scale", section + "llama_4_scaling_beta"}))
      return std::min(context, settings.size({"rope.scaling.original_context_length",
                                              section + "original_max_position_embeddings"}));
  return context;
}

class Llama final : public Decoder {
 public:
  Llama(const Settings& settings, WeightSet& weights, const Variant& variant)
      : is_scaled_(variant.residual_scale != 1 || variant.logit_divisor != 1) {
    const llama::Reader read(settings, weights, variant);
    shape_ = read.describe();
    shape_.context = exact_context(settings, shape_.context);
    if (const Name causal{"attention.causal", "is_causal"}; !settings.flag(causal, true))
      settings.reject(causal, "is false: this model does not generate text");
    const int window = settings.count({"attention.sliding_window", "sliding_window"}, 0);
    const HeadShape all_keys = shape_.attention.front();
    shape_.attention.clear();

    const std::string root = find_text_model(weights);
    const int width = shape_.hidden_size;
    read_embedding(weights, root + "embed_tokens.weight",
                   static_cast<float>(variant.embedding_scale / variant.residual_scale));
    for (int index = 0; index < read.layers(); ++index) {
      weights.begin_layer(index);
      layers_.push_back(read.layer(layer_prefix(root, index), width));
      HeadShape heads = all_keys;
      if (window > 0 && window < shape_.context && slides(settings, index)) heads.window = window;
      shape_.layers.push_back({.attention = shape_.add_attention(heads)});
    }
    read_head(settings, weights,
              read.norm({"output_norm.weight", root + "norm.weight"}, width,
                        static_cast<float>(1 / variant.logit_divisor)),
              settings.format() == FileFormat::kGguf || root != "model.");
  }

  TokenTables token_tables() const override {
    return is_scaled_ ? TokenTables{} : Decoder::token_tables();
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const llama::Layer& w = layers_[index];
    return w.run(s, s.project(s.rms_norm(x, w.attention_norm), *w.qkv), x);
  }

 private:
  bool is_scaled_;  // A drafter would then not read the residual stream that it was trained on.
  std::vector<llama::Layer> layers_;
};

}  // namespace

std::unique_ptr<Family> read_llama(const Settings& settings, WeightSet& weights) {
  const bool mixtral =
      settings.count({"expert_count", ""}, 0) > 0 || settings.architecture() == "mixtral";
  const Variant variant{.family = mixtral ? "mixtral" : "llama",
                        .pairs = llama::rope_pairs(settings),
                        .experts = mixtral,
                        .mixtral = mixtral};
  return std::make_unique<Llama>(settings, weights, variant);
}

std::unique_ptr<Family> read_mistral3(const Settings& settings, WeightSet& weights) {
  const Variant variant{.family = "mistral3", .pairs = llama::rope_pairs(settings)};
  return std::make_unique<Llama>(settings, weights, variant);
}

std::unique_ptr<Family> read_phi3(const Settings& settings, WeightSet& weights) {
  return std::make_unique<Llama>(settings, weights, Variant{.family = "phi3", .phi = true});
}

std::unique_ptr<Family> read_granite(const Settings& settings, WeightSet& weights) {
  if (const Name rotates{"rope.scaling.finetuned", ""}; !settings.flag(rotates, true))
    settings.reject(rotates, "is false: attention without RoPE is not supported");
  const Variant granite{
      .family = "granite",
      .pairs = llama::rope_pairs(settings),
      .score_scale =
          static_cast<float>(settings.positive({"attention.scale", "attention_multiplier"}, 1)),
      .residual_scale = settings.positive({"residual_scale", "residual_multiplier"}, 1),
      .embedding_scale = settings.positive({"embedding_scale", "embedding_multiplier"}, 1),
      .logit_divisor = settings.positive({"logit_scale", "logits_scaling"}, 1)};
  return std::make_unique<Llama>(settings, weights, granite);
}

std::unique_ptr<Family> read_glm4moe(const Settings& settings, WeightSet& weights) {
  const Variant glm{.family = "glm4moe",
                    .head_norms = weights.has(
                        {"blk.0.attn_q_norm.weight", "model.layers.0.self_attn.q_norm.weight"}),
                    .experts = true,
                    .glm = true};
  auto family = std::make_unique<Llama>(settings, weights, glm);
  skip_mtp_layer(settings, weights, family->shape().layer_count());
  return family;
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
