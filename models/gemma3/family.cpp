// Gemma 3's text model: the layer of gemma4/layer.h, with scaled scores and no norm of the values.
// The scale is folded into the queries' norm.
#include "models/gemma4/family.h"

#include <algorithm>
#include <cmath>

#include "models/layers/rope.h"
#include "weights/file.h"

namespace tessera {
namespace {

using gemma4::kGelu;

// The published configs leave out whatever transformers has as a default.
constexpr const char* kDefaults = R"({
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "rms_norm_eps": 1e-6,
  "max_position_embeddings": 131072, "rope_theta": 1e6, "query_pre_attn_scalar": 256})";

constexpr int kLayersOf27B = 62;

class Reader {
 public:
  Reader(const Settings& settings, WeightSet& weights)
      : settings_(settings),
        weights_(weights),
        gguf_(settings.format() == FileFormat::kGguf),
        width_(settings.size({"embedding_length", "hidden_size"})),
        ffn_width_(settings.size({"feed_forward_length", "intermediate_size"})),
        layers_(settings.size({"block_count", "num_hidden_layers"})),
        eps_(static_cast<float>(
            settings.positive({"attention.layer_norm_rms_epsilon", "rms_norm_eps"}))),
        heads_(read_heads(settings, {})) {}

  gemma4::Model read() {
    gemma4::refuse_other_activations(settings_);
    if (const Name key{"attn_logit_softcapping", "attn_logit_softcapping"}; settings_.has(key))
      settings_.reject(key, "is not supported");
    if (const Name key{"", "use_bidirectional_attention"}; settings_.flag(key, false))
      settings_.reject(key, "lets tokens see later ones: this model does not generate text");
    const Rope global = rope(false);
    const Rope local = rope(true);
    root_ = find_text_model(weights_);

    const Name embedding = name("token_embd", "embed_tokens");
    gemma4::Model model;
    model.shape = {.family = "gemma3",
                   .vocab = weights_.rows_of(embedding),
                   .context = global.context,
                   .hidden_size = width_,
                   .residual_width = width_,
                   .projection_width = query_width() + 2 * key_width(),
                   .branch_width = width_,
                   .activation_width = std::max({width_, query_width(), ffn_width_})};
    model.embedding = weights_.token_matrix(width_, {embedding, model.shape.vocab});
    const HeadShard shard = weights_.shard().heads(heads_);
    for (int index = 0; index < layers_; ++index) {
      weights_.begin_layer(index);
      HeadShape heads = shard.own;
      if (slides(index))
        heads.window = settings_.size({"attention.sliding_window", "sliding_window"});
      model.shape.layers.push_back({.attention = model.shape.add_attention(heads)});
      const gemma4::Layer& w = model.layers.emplace_back(
          gemma4::Layer{attention(index, heads.window > 0 ? local : global), ffn(index)});
      weights_.shard_attention(shard, w.attention.qkv, w.attention.out);
      weights_.shard_ffn(w.ffn.gate_up, w.ffn.down);
    }
    model.output_norm = norm(name("output_norm", "norm"), width_);
    model.output = read_output(settings_, weights_, embedding, *model.embedding, true);
    if (const Name cap{"final_logit_softcapping", "final_logit_softcapping"}; settings_.has(cap))
      model.logit_cap = static_cast<float>(settings_.positive(cap));
    return model;
  }

 private:
  int query_width() const { return heads_.heads * heads_.size; }
  int key_width() const { return heads_.kv_heads * heads_.size; }

  Name name(const std::string& gguf, const std::string& safetensors) const {
    return {gguf + ".weight", root_ + safetensors + ".weight"};
  }
  Name name(int layer, const char* gguf, const char* safetensors) const {
    return name(fmt::format("blk.{}.{}", layer, gguf),
                fmt::format("layers.{}.{}", layer, safetensors));
  }

  // Conversion to GGUF adds the 1.
  NormWeight norm(const Name& name, int size, float scale = 1) const {
    std::vector<float> values = weights_.read_vector({name, size});
    for (float& value : values) value = (gguf_ ? value : value + 1) * scale;
    return {weights_.learned(std::move(values)), eps_};
  }

  bool slides(int layer) const {
    if (const Name types{"", "layer_types"}; settings_.has(types))
      return settings_.of_layer(layer).text(types, "") == "sliding_attention";
    const int period =
        settings_.size({"attention.sliding_window_pattern", "sliding_window_pattern"}, 6);
    return (layer + 1) % period != 0 && (!gguf_ || settings_.has({"attention.sliding_window", ""}));
  }

  // Before transformers 5, the settings of RoPE were those of the global layers alone.
  Rope rope(bool sliding) const {
    const bool by_kind = settings_.has({"", "rope_parameters.full_attention"});
    if (by_kind || (gguf_ && sliding))
      return read_rope(settings_, weights_, heads_.size,
                       sliding ? RopeLayers::kSliding : RopeLayers::kGlobal);
    if (!sliding) return read_rope(settings_, weights_, heads_.size);
    refuse_rope_flags(settings_);
    const double base = settings_.positive({"", "rope_local_base_freq"}, 1e4);
    return {yarn_frequencies(heads_.size, base, {.factor = 1})};
  }

  // GGUF has no key for it. Only in the 27B is it not the size of a head.
  float score_scale() const {
    const int usual = layers_ == kLayersOf27B ? width_ / heads_.heads : heads_.size;
    return static_cast<float>(1 /
                              std::sqrt(settings_.positive({"", "query_pre_attn_scalar"}, usual)));
  }

  gemma4::AttentionWeights attention(int layer, const Rope& rope) const {
    const std::vector<Part> qkv = {{name(layer, "attn_q", "self_attn.q_proj"), query_width()},
                                   {name(layer, "attn_k", "self_attn.k_proj"), key_width()},
                                   {name(layer, "attn_v", "self_attn.v_proj"), key_width()}};
    const Name fused = name(layer, "attn_qkv", "self_attn.qkv_proj");
    const Name out = name(layer, "attn_output", "self_attn.o_proj");
    return {
        .norm = norm(name(layer, "attn_norm", "input_layernorm"), width_),
        .qkv = weights_.precise_stack(weights_.take_parts(width_, qkv, fused)),
        .heads = {.q_norm = norm(name(layer, "attn_q_norm", "self_attn.q_norm"), heads_.size,
                                 score_scale()),
                  .k_norm = norm(name(layer, "attn_k_norm", "self_attn.k_norm"), heads_.size),
                  .frequencies = weights_.constant(rope.frequencies),
                  .rope_gain = rope.gain},
        .out = weights_.precise_matrix(query_width(), {{out, width_}}),
        .post_norm = norm(name(layer, "post_attention_norm", "post_attention_layernorm"), width_)};
  }

  gemma4::FeedForwardWeights ffn(int layer) const {
    const Part gate{name(layer, "ffn_gate", "mlp.gate_proj"), ffn_width_};
    const Part up{name(layer, "ffn_up", "mlp.up_proj"), ffn_width_};
    const Part down{name(layer, "ffn_down", "mlp.down_proj"), width_};
    return {.norm = norm(name(layer, "ffn_norm", "pre_feedforward_layernorm"), width_),
            .gate_up = weights_.gated_matrix(width_, gate, up, kGelu),
            .down = weights_.precise_matrix(ffn_width_, {down}),
            .post_norm = norm(name(layer, "post_ffw_norm", "post_feedforward_layernorm"), width_)};
  }

  const Settings& settings_;
  WeightSet& weights_;
  bool gguf_;
  int width_, ffn_width_, layers_;
  float eps_;
  HeadShape heads_;
  std::string root_;
};

}  // namespace

std::unique_ptr<Family> read_gemma3(const Settings& settings, WeightSet& weights) {
  return gemma4::make_family(Reader(settings.with_defaults(kDefaults), weights).read());
}

}  // namespace tessera
