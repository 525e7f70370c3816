// GLM-4.7-Flash: latent attention, and then GLM-4.5's FFN. GGUF files call it deepseek2.
#include "models/layers/decoder.h"
#include "models/layers/ffn.h"
#include "models/layers/latent_attention.h"

namespace tessera {
namespace {

struct Layer : Ffn {
  NormWeight attention_norm;
  LatentAttention::Weights attention;
};

class Glm4MoeLite final : public Decoder {
 public:
  Glm4MoeLite(const Settings& settings, WeightSet& weights, int width)
      : Decoder({.family = "glm4moe-lite", .hidden_size = width, .residual_width = width}),
        attention_(settings, weights, shape_) {
    const NormReader norm = norm_reader(settings, weights);
    const GlmFfnReader ffn(settings, weights, width);
    require_activation(settings);
    shape_.activation_width = std::max(shape_.activation_width, ffn.widest());
    const int layers =
        count_own_layers(settings, weights, settings.size({"block_count", "num_hidden_layers"}));

    read_embedding(weights, "model.embed_tokens.weight");
    for (int index = 0; index < layers; ++index) {
      weights.begin_layer(index);
      const Name prefix = layer_prefix("model.", index);
      Layer& w = layers_.emplace_back();
      w.attention_norm = norm(within(prefix, "attn_norm.weight", "input_layernorm.weight"), width);
      w.attention = attention_.read(weights, within(prefix, "", "self_attn"));
      w.ffn_norm =
          norm(within(prefix, "ffn_norm.weight", "post_attention_layernorm.weight"), width);
      ffn.read(within(prefix, "", "mlp"), w);
      shape_.layers.push_back({.values_are_keys = true});
    }
    read_head(settings, weights, norm({"output_norm.weight", "model.norm.weight"}, width),
              settings.format() == FileFormat::kGguf);
    skip_mtp_layer(settings, weights, layers);
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const Layer& w = layers_[index];
    attention_.attend(s, s.rms_norm(x, w.attention_norm), w.attention, x);
    return w.feed_forward(s, x);
  }

 private:
  LatentAttention attention_;
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Family> read_glm4moe_lite(const Settings& settings, WeightSet& weights) {
  return std::make_unique<Glm4MoeLite>(settings, weights,
                                       settings.size({"embedding_length", "hidden_size"}));
}

}  // namespace tessera
