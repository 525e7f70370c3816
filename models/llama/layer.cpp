#include "models/llama/layer.h"

#include <algorithm>
#include <cmath>

#include "models/family.h"
#include "weights/file.h"

namespace tessera::llama {
namespace {

int read_shared_width(const Settings& settings) {
  constexpr int kMaxWidth = 1 << 20;
  const Name count{"expert_shared_count", "n_shared_experts"};
  const int64_t width =
      int64_t{settings.count(count, 1)} * settings.size(ExpertKeys().intermediate_size);
  if (width > kMaxWidth) settings.reject(count, "is too large");
  return static_cast<int>(width);
}

}  // namespace

Tensor Layer::run(Step& s, Tensor projected, Tensor x) const {
  const Activations attended = s.rotate_and_attend(projected, heads, attention);
  if (!s.output_is_needed()) return x;
  s.add_projection(x, attended, *attention_out);

  x = s.needed_rows(x);
  const Normed h = s.rms_norm(x, ffn_norm);
  if (!moe) {
    s.add_projection(x, s.gated_linear(h, *gate_up), *down);
  } else if (gate_up == nullptr) {
    run_moe(s, h, *moe, x, Write::kAdd);
  } else {
    const Activations hidden = s.new_activations(gate_up->loaded->rows());
    s.device().run(RmsNormOp{h});
    s.device().run(GatedGemmOp{h.workspace, *gate_up->loaded, hidden});
    run_moe(s, already_normed(h.workspace), *moe, x, Write::kAdd);
    s.add_projection(x, hidden, *down);
  }
  return x;
}

Reader::Reader(const Settings& settings, WeightSet& weights, const Variant& variant)
    : settings_(settings),
      weights_(weights),
      variant_(variant),
      hidden_size_(settings.size({"embedding_length", "hidden_size"})),
      ffn_width_(settings.size({"feed_forward_length", "intermediate_size"},
                               variant.experts ? std::optional(hidden_size_) : std::nullopt)),
      shared_width_(variant.glm ? read_shared_width(settings) : 0),
      heads_(read_heads(settings, variant.head_size)),
      eps_(static_cast<float>(
          settings.positive({"attention.layer_norm_rms_epsilon", "rms_norm_eps"}) /
          (variant.residual_scale * variant.residual_scale))),
      rope_(rope()),
      layers_(count_own_layers(settings, weights,
                               settings.size({"block_count", "num_hidden_layers"}))) {
  const Name activation{"", "hidden_act"};
  if (const std::string name = settings.text(activation, "silu"); name != "silu" && name != "swish")
    settings.reject(activation, fmt::format("is {}, and only silu is supported", quote(name)));
  if (const Name experts{"expert_count", ""}; !variant.experts && settings.count(experts, 0) > 0)
    settings.reject(experts, "asks for a mixture of experts, which is not supported");
}

Rope Reader::rope() const {
  if (variant_.phi) return read_long_rope(settings_, weights_, heads_.size);
  if (variant_.glm) return read_partial_rope(settings_, heads_.size, 0.5);
  return read_rope(settings_, weights_, heads_.size);
}

ModelShape Reader::describe() const {
  return {.family = variant_.family,
          .context = rope_.context,
          .hidden_size = hidden_size_,
          .attention = {weights_.shard().heads(heads_).own},
          .residual_width = hidden_size_,
          .projection_width = query_width() + 2 * key_width(),
          .activation_width = std::max({hidden_size_, query_width(), ffn_width_, shared_width_})};
}

NormWeight Reader::norm(const Name& name, int size, float scale) const {
  std::vector<float> values = weights_.read_vector({name, size});
  for (float& value : values) value *= scale;
  return {weights_.learned(std::move(values)), eps_};
}

Layer Reader::layer(const Name& prefix, int inputs) const {
  const auto name = [&](const char* gguf, const char* safetensors, const char* kind = "weight") {
    return Name{fmt::format("{}.{}.{}", prefix.gguf, gguf, kind),
                fmt::format("{}.{}.{}", prefix.safetensors, safetensors, kind)};
  };
  const auto qkv = [&](const char* kind) {
    return std::vector<Part>{{name("attn_q", "self_attn.q_proj", kind), query_width()},
                             {name("attn_k", "self_attn.k_proj", kind), key_width()},
                             {name("attn_v", "self_attn.v_proj", kind), key_width()}};
  };
  weights_.skip(name("", "self_attn.rotary_emb", "inv_freq"));

  Layer w;
  w.attention_norm = norm(name("attn_norm", "input_layernorm"), hidden_size_);
  const auto fused = [&](const char* kind) { return name("attn_qkv", "self_attn.qkv_proj", kind); };
  w.qkv = weights_.stack(weights_.take_parts(inputs, qkv("weight"), fused("weight")));
  w.heads = {.frequencies = weights_.constant(rope_.frequencies),
             .pairs = variant_.pairs,
             .rope_gain = rope_.gain,
             .unrotated = heads_.size - 2 * static_cast<int>(rope_.frequencies.size())};
  if (weights_.has(fused("bias")))
    w.heads.bias = weights_.vector({{fused("bias"), query_width() + 2 * key_width()}});
  else if (variant_.qkv_bias || weights_.has(qkv("bias").front().name))
    w.heads.bias = weights_.vector(qkv("bias"));
  if (variant_.head_norms) {
    w.heads.q_norm = norm(name("attn_q_norm", "self_attn.q_norm"), heads_.size);
    w.heads.k_norm = norm(name("attn_k_norm", "self_attn.k_norm"), heads_.size);
  }
  w.attention.scale = variant_.score_scale.value_or(1 / std::sqrt(static_cast<float>(heads_.size)));
  w.attention_out =
      weights_.matrix(query_width(), {{name("attn_output", "self_attn.o_proj"), hidden_size_}});
  weights_.shard_attention(weights_.shard().heads(heads_), w.qkv, w.attention_out, w.heads.bias);
  const char* const ffn_norm = variant_.glm ? "post_attention_norm" : "ffn_norm";
  w.ffn_norm = norm(name(ffn_norm, "post_attention_layernorm"), hidden_size_);
  if (variant_.experts) w.moe = read_moe(prefix);
  if (!w.moe || shared_width_ > 0) read_ffn(prefix, w);
  return w;
}

// The dense FFN or, beside an MoE, the shared expert.
void Reader::read_ffn(const Name& prefix, Layer& w) const {
  const auto name = [&](const char* gguf, const char* safetensors) {
    return Name{fmt::format("{}.ffn_{}{}.weight", prefix.gguf, gguf, w.moe ? "_shexp" : ""),
                fmt::format("{}.mlp.{}{}_proj.weight", prefix.safetensors,
                            w.moe ? "shared_experts." : "", safetensors)};
  };
  const int width = w.moe ? shared_width_ : ffn_width_;
  w.gate_up = weights_.gated_stack(
      weights_.take_parts(hidden_size_, {{name("gate", "gate"), width}, {name("up", "up"), width}},
                          variant_.phi ? name("up", "gate_up") : Name{}));
  w.down = weights_.matrix(width, {{name("down", "down"), hidden_size_}});
  weights_.shard_ffn(w.gate_up, w.down);
}

// A model may keep some layers dense.
std::optional<Moe> Reader::read_moe(const Name& prefix) const {
  const std::string mixtral_block = prefix.safetensors + ".block_sparse_moe.";
  const std::string block = weights_.has({"", mixtral_block + "gate.weight"})
                                ? mixtral_block
                                : prefix.safetensors + ".mlp.";
  const auto name = [&](const char* gguf, const char* safetensors) {
    return Name{prefix.gguf + "." + gguf, block + safetensors};
  };
  if (weights_.has(name("ffn_up.weight", "up_proj.weight"))) return std::nullopt;
  ExpertKeys keys;
  if (variant_.mixtral) keys.intermediate_size = {"feed_forward_length", "intermediate_size"};
  if (variant_.glm) keys.count.safetensors = "n_routed_experts";
  const ExpertShape shape = read_expert_shape(settings_, hidden_size_, keys);
  const bool renormalises = variant_.glm
                                ? settings_.format() != FileFormat::kGguf
                                : variant_.mixtral || settings_.format() == FileFormat::kGguf ||
                                      settings_.architecture() == "qwen3_vl_moe";
  RouterWeights router{
      .matrix = weights_.float_matrix(hidden_size_,
                                      {{name("ffn_gate_inp.weight", "gate.weight"), shape.count}}),
      .renormalise = settings_.flag({"expert_weights_norm", "norm_topk_prob"}, renormalises)};
  if (variant_.glm) {
    router.score = ExpertScore::kSigmoid;
    router.scale = static_cast<float>(
        settings_.positive({"expert_weights_scale", "routed_scaling_factor"}, 1));
    router.bias =
        weights_.array(name("exp_probs_b.bias", "gate.e_score_correction_bias"), {shape.count});
  }
  return Moe{router, read_experts(weights_, {prefix.gguf, block + "experts"}, shape)};
}

}  // namespace tessera::llama
