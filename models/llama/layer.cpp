#include "models/llama/layer.h"

#include <algorithm>

#include "models/layers/decoder.h"

namespace tessera::llama {
namespace {

AttentionReader attention_reader(const Settings& settings, WeightSet& weights,
                                 const Variant& variant, int hidden_size) {
  const HeadShape heads = read_heads(settings, variant.head_size);
  AttentionReader reader{.weights = weights,
                         .heads = heads,
                         .hidden_size = hidden_size,
                         .rope = variant.phi   ? read_long_rope(settings, weights, heads.size)
                                 : variant.glm ? read_partial_rope(settings, heads.size, 0.5)
                                               : read_rope(settings, weights, heads.size),
                         .pairs = variant.pairs,
                         .needs_bias = variant.qkv_bias};
  const std::string& architecture = settings.architecture();
  if (architecture.starts_with("qwen3vl") || architecture.starts_with("qwen3_vl"))
    reader.rope.sections = read_rope_sections(settings, {20, 20});
  return reader;
}

}  // namespace

Tensor Layer::run(Step& s, Tensor projected, Tensor x) const {
  attend(s, projected, x);
  return feed_forward(s, x);
}

Reader::Reader(const Settings& settings, WeightSet& weights, const Variant& variant)
    : settings_(settings),
      weights_(weights),
      variant_(variant),
      hidden_size_(settings.size({"embedding_length", "hidden_size"})),
      ffn_width_(settings.size({"feed_forward_length", "intermediate_size"},
                               variant.experts ? std::optional(hidden_size_) : std::nullopt)),
      attention_(attention_reader(settings, weights, variant, hidden_size_)),
      eps_(static_cast<float>(
          settings.positive({"attention.layer_norm_rms_epsilon", "rms_norm_eps"}) /
          (variant.residual_scale * variant.residual_scale))),
      layers_(count_own_layers(settings, weights,
                               settings.size({"block_count", "num_hidden_layers"}))) {
  require_activation(settings);
  if (const Name experts{"expert_count", ""}; !variant.experts && settings.count(experts, 0) > 0)
    settings.reject(experts, "asks for a mixture of experts, which is not supported");
  if (variant.glm) glm_ffn_.emplace(settings, weights, hidden_size_);
}

ModelShape Reader::describe() const {
  ModelShape shape = attention_.describe(variant_.family);
  shape.activation_width =
      std::max(shape.activation_width, glm_ffn_ ? glm_ffn_->widest() : ffn_width_);
  return shape;
}

NormWeight Reader::norm(const Name& name, int size, float scale) const {
  std::vector<float> values = weights_.read_vector({name, size});
  for (float& value : values) value *= scale;
  return {weights_.learned(std::move(values)), eps_};
}

Layer Reader::layer(const Name& prefix, int inputs) const {
  const auto layer_norm = [&](const std::string& gguf, const std::string& safetensors, int size) {
    return norm(within(prefix, gguf + ".weight", safetensors + ".weight"), size);
  };
  Layer w{attention_.read(within(prefix, "", "self_attn"), inputs)};
  w.attention_norm = layer_norm("attn_norm", "input_layernorm", hidden_size_);
  if (variant_.head_norms) {
    w.heads.q_norm = layer_norm("attn_q_norm", "self_attn.q_norm", attention_.heads.size);
    w.heads.k_norm = layer_norm("attn_k_norm", "self_attn.k_norm", attention_.heads.size);
  }
  w.attention.scale = variant_.score_scale.value_or(w.attention.scale);
  w.ffn_norm = layer_norm(variant_.glm ? "post_attention_norm" : "ffn_norm",
                          "post_attention_layernorm", hidden_size_);

  const bool mixtral_names = weights_.has(within(prefix, "", "block_sparse_moe.gate.weight"));
  const Name block = within(prefix, "", mixtral_names ? "block_sparse_moe" : "mlp");
  if (glm_ffn_)
    glm_ffn_->read(block, w);
  else if (variant_.experts && !is_dense_ffn(weights_, block))
    w.moe = read_moe(block);
  else
    w.read_gated(weights_, block, hidden_size_, ffn_width_, variant_.phi);
  return w;
}

Moe Reader::read_moe(const Name& block) const {
  ExpertKeys keys;
  if (variant_.mixtral) keys.intermediate_size = {"feed_forward_length", "intermediate_size"};
  const ExpertShape shape = read_expert_shape(settings_, hidden_size_, keys);
  const bool renormalises = variant_.mixtral || settings_.format() == FileFormat::kGguf ||
                            settings_.architecture() == "qwen3_vl_moe";
  const Name matrix = within(block, "ffn_gate_inp.weight", "gate.weight");
  return {{.matrix = weights_.float_matrix(hidden_size_, {{matrix, shape.count}}),
           .renormalise = settings_.flag({"expert_weights_norm", "norm_topk_prob"}, renormalises)},
          read_experts(weights_, within(block, "", "experts"), shape)};
}

}  // namespace tessera::llama
