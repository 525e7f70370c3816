// Llama, and the families that share its layer. With N for RMSNorm:
//
//   h = N(x);  x += Wo attention(rope(Wq h), rope(Wk h), Wv h)
//   h = N(x);  x += Wdown (silu(Wgate h) * Wup h)
//
// Qwen2 adds a bias to q, k and v. Qwen3 norms each head of q and k before RoPE, and Qwen3-MoE also
// has an MoE in place of the second line's dense FFN.
#include <algorithm>
#include <cmath>
#include <utility>

#include "models/family.h"
#include "models/layers/moe.h"
#include "models/layers/rope.h"
#include "models/step/step.h"
#include "weights/file.h"

namespace tessera {
namespace {

struct Variant {
  const char* family;
  RopePairs pairs = RopePairs::kSplit;
  bool qkv_bias = false;  // Always there. In the other families it is optional.
  bool head_norms = false;
  bool experts = false;
  std::optional<int> head_size;  // If the settings give none; otherwise hidden_size / heads.
};

struct Layer {
  NormWeight attention_norm;
  const MatrixWeight* qkv = nullptr;
  HeadWeights heads;
  const MatrixWeight* attention_out = nullptr;
  NormWeight ffn_norm;
  const MatrixWeight* gate_up = nullptr;
  const MatrixWeight* down = nullptr;
  std::optional<Moe> moe;  // In place of gate_up and down.
};

HeadShape read_heads(const Settings& settings, int hidden_size, const Variant& variant) {
  const Name kv_heads{"attention.head_count_kv", "num_key_value_heads"};
  const Name key_size{"attention.key_length", "head_dim"};
  const Name value_size{"attention.value_length", ""};
  HeadShape shape{.heads = settings.size({"attention.head_count", "num_attention_heads"})};
  shape.kv_heads = settings.size(kv_heads, shape.heads);
  shape.size = settings.size(key_size, variant.head_size.value_or(hidden_size / shape.heads));
  check_heads(settings, shape, kv_heads, key_size, value_size);
  return shape;
}

bool any_layer_slides(const Settings& settings, int layers) {
  if (const Name types{"", "layer_types"}; settings.has(types))
    return std::ranges::any_of(settings.texts(types),
                               [](const std::string& type) { return type != "full_attention"; });
  if (settings.format() == FileFormat::kGguf || settings.architecture() == "mistral") return true;
  return settings.flag({"", "use_sliding_window"}, false) &&
         settings.count({"", "max_window_layers"}, 0) < layers;
}

// Settings under which the formulas above are not the model's.
void refuse_other_layers(const Settings& settings, int layers, int context) {
  if (const Name causal{"attention.causal", "is_causal"}; !settings.flag(causal, true))
    settings.reject(causal, "is false: this model does not generate text");
  const Name activation{"", "hidden_act"};
  if (const std::string name = settings.text(activation, "silu"); name != "silu" && name != "swish")
    settings.reject(activation, fmt::format("is {}, and only silu is supported", quote(name)));
  const Name window{"attention.sliding_window", "sliding_window"};
  const int tokens = settings.count(window, 0);
  if (tokens > 0 && tokens < context && any_layer_slides(settings, layers))
    settings.reject(window, fmt::format("is {}, and sliding windows are not supported", tokens));
}

// Which layers are MoE layers, and how they route.
class SparseLayers {
 public:
  SparseLayers(const Settings& settings, int hidden_size)
      : shape_(read_expert_shape(settings, hidden_size)),
        renormalise_(settings.flag({"expert_weights_norm", "norm_topk_prob"},
                                   settings.format() == FileFormat::kGguf)) {}

  // A model may keep some layers dense.
  std::optional<Moe> read(WeightSet& weights, int index) const {
    const Name prefix{fmt::format("blk.{}", index), fmt::format("model.layers.{}.mlp", index)};
    if (weights.has({prefix.gguf + ".ffn_up.weight", prefix.safetensors + ".up_proj.weight"}))
      return std::nullopt;
    const Name router{prefix.gguf + ".ffn_gate_inp.weight", prefix.safetensors + ".gate.weight"};
    return Moe{{.matrix = weights.float_matrix(shape_.hidden_size, {{router, shape_.count}}),
                .renormalise = renormalise_},
               read_experts(weights, {prefix.gguf, prefix.safetensors + ".experts"}, shape_)};
  }

 private:
  ExpertShape shape_;
  bool renormalise_;
};

class Llama final : public Family {
 public:
  Llama(const Settings& settings, WeightSet& weights, const Variant& variant)
      : variant_(variant),
        hidden_size_(settings.size({"embedding_length", "hidden_size"})),
        ffn_width_(settings.size({"feed_forward_length", "intermediate_size"},
                                 variant.experts ? std::optional(hidden_size_) : std::nullopt)),
        heads_(read_heads(settings, hidden_size_, variant)),
        eps_(static_cast<float>(
            settings.positive({"attention.layer_norm_rms_epsilon", "rms_norm_eps"}))),
        rope_(read_rope(settings, weights, heads_.size)) {
    shape_ = {.family = variant.family,
              .context = rope_.context,
              .hidden_size = hidden_size_,
              .attention = {heads_},
              .residual_width = hidden_size_,
              .projection_width = query_width() + 2 * key_width(),
              .activation_width = std::max({hidden_size_, query_width(), ffn_width_})};
    const int layers = settings.size({"block_count", "num_hidden_layers"});
    refuse_other_layers(settings, layers, shape_.context);
    if (variant.experts)
      sparse_.emplace(settings, hidden_size_);
    else if (const Name experts{"expert_count", ""}; settings.count(experts, 0) > 0)
      settings.reject(experts, "asks for a mixture of experts, which is not supported");

    shape_.vocab = weights.rows_of(embedding_name());
    embedding_ = weights.token_matrix(hidden_size_, {embedding_name(), shape_.vocab});
    for (int index = 0; index < layers; ++index) layers_.push_back(read_layer(weights, index));
    shape_.layers.resize(layers);
    output_norm_ = read_norm(weights, {"output_norm.weight", "model.norm.weight"}, hidden_size_);
    output_ = read_output(settings, weights, embedding_name(), *embedding_,
                          settings.format() == FileFormat::kGguf);
  }

  const ModelShape& shape() const override { return shape_; }

  Tensor embed(Step& s) const override { return s.embed(*embedding_); }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const Layer& w = layers_[index];
    const Tensor qkv = s.project(s.rms_norm(x, w.attention_norm), *w.qkv);
    const float scale = 1 / std::sqrt(static_cast<float>(heads_.size));
    const Activations heads = s.rotate_and_attend(qkv, w.heads, {scale});
    if (!s.output_is_needed()) return x;
    s.add_projection(x, heads, *w.attention_out);

    x = s.needed_rows(x);
    const Normed h = s.rms_norm(x, w.ffn_norm);
    if (w.moe)
      run_moe(s, h, *w.moe, x, Write::kAdd);
    else
      s.add_projection(x, s.gated_linear(h, *w.gate_up), *w.down);
    return x;
  }

  Tensor logits(Step& s, Tensor x) const override {
    return s.logits(s.rms_norm(x, output_norm_), *output_);
  }

 private:
  static Name embedding_name() { return {"token_embd.weight", "model.embed_tokens.weight"}; }
  int query_width() const { return heads_.heads * heads_.size; }
  int key_width() const { return heads_.kv_heads * heads_.size; }

  NormWeight read_norm(WeightSet& weights, const Name& name, int size) const {
    return {weights.vector({{name, size}}), eps_};
  }

  Layer read_layer(WeightSet& weights, int index) const {
    const auto name = [&](const char* gguf, const char* safetensors, const char* kind = "weight") {
      return Name{fmt::format("blk.{}.{}.{}", index, gguf, kind),
                  fmt::format("model.layers.{}.{}.{}", index, safetensors, kind)};
    };
    const auto qkv = [&](const char* kind) {
      return std::vector<Part>{{name("attn_q", "self_attn.q_proj", kind), query_width()},
                               {name("attn_k", "self_attn.k_proj", kind), key_width()},
                               {name("attn_v", "self_attn.v_proj", kind), key_width()}};
    };
    weights.begin_layer(index);
    weights.skip(name("", "self_attn.rotary_emb", "inv_freq"));

    Layer w;
    w.attention_norm = read_norm(weights, name("attn_norm", "input_layernorm"), hidden_size_);
    w.qkv = weights.matrix(hidden_size_, qkv("weight"));
    w.heads = {.frequencies = weights.constant(rope_.frequencies),
               .pairs = variant_.pairs,
               .rope_gain = rope_.gain};
    if (variant_.qkv_bias || weights.has(qkv("bias").front().name))
      w.heads.bias = weights.vector(qkv("bias"));
    if (variant_.head_norms) {
      w.heads.q_norm = read_norm(weights, name("attn_q_norm", "self_attn.q_norm"), heads_.size);
      w.heads.k_norm = read_norm(weights, name("attn_k_norm", "self_attn.k_norm"), heads_.size);
    }
    w.attention_out =
        weights.matrix(query_width(), {{name("attn_output", "self_attn.o_proj"), hidden_size_}});
    w.ffn_norm = read_norm(weights, name("ffn_norm", "post_attention_layernorm"), hidden_size_);
    if (sparse_) w.moe = sparse_->read(weights, index);
    if (w.moe) return w;
    w.gate_up = weights.gated_matrix(hidden_size_, {name("ffn_gate", "mlp.gate_proj"), ffn_width_},
                                     {name("ffn_up", "mlp.up_proj"), ffn_width_});
    w.down = weights.matrix(ffn_width_, {{name("ffn_down", "mlp.down_proj"), hidden_size_}});
    return w;
  }

  Variant variant_;
  int hidden_size_, ffn_width_;
  HeadShape heads_;
  float eps_;
  Rope rope_;
  std::optional<SparseLayers> sparse_;
  ModelShape shape_;

  const MatrixWeight* embedding_ = nullptr;
  std::vector<Layer> layers_;
  NormWeight output_norm_;
  const MatrixWeight* output_ = nullptr;
};

}  // namespace

std::unique_ptr<Family> read_llama(const Settings& settings, WeightSet& weights) {
  // Conversion to GGUF reorders the rows of q and k, so that each pair lies together.
  const bool gguf = settings.format() == FileFormat::kGguf;
  const Variant llama{.family = "llama", .pairs = gguf ? RopePairs::kAdjacent : RopePairs::kSplit};
  return std::make_unique<Llama>(settings, weights, llama);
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
