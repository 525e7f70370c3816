#include "models/gemma4/weights.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <utility>

#include "models/family.h"
#include "models/layers/rope.h"
#include "weights/file.h"

namespace tessera::gemma4 {
namespace {

constexpr std::string_view kMultimodalPrefix = "model.language_model.";
constexpr int kWidest = 1 << 20;

class Reader {
 public:
  Reader(const Settings& settings, WeightSet& weights, const ModelShape* target)
      : settings_(settings),
        weights_(weights),
        target_(target),
        gguf_(settings.format() == FileFormat::kGguf),
        multimodal_(weights.has({"", fmt::format("{}embed_tokens.weight", kMultimodalPrefix)})),
        hidden_size_(settings.size({"embedding_length", "hidden_size"})),
        layers_(settings.size({"block_count", "num_hidden_layers"})),
        cached_layers_(target != nullptr ? 0 : layers_ - settings.count(shared_layers_key(), 0)),
        eps_(static_cast<float>(
            settings.positive({"attention.layer_norm_rms_epsilon", "rms_norm_eps"}, 1e-6))) {}

  Model read() && {
    refuse_other_layers();
    skip_vision_and_audio();
    const Name embedding = name("token_embd", "embed_tokens");
    shape() = {.family = "gemma4",
               .vocab = target_ != nullptr ? target_->vocab : weights_.rows_of(embedding),
               .hidden_size = hidden_size_,
               .residual_width = hidden_size_,
               .projection_width = hidden_size_,
               .branch_width = hidden_size_,
               .activation_width = hidden_size_};
    model_.embedding = weights_.token_matrix(hidden_size_, {embedding, shape().vocab});
    read_layer_embeddings();
    for (; layer_ < layers_; ++layer_) read_layer();
    model_.output_norm = norm(name("output_norm", "norm"), hidden_size_);
    model_.output = read_output(settings_, weights_, embedding, *model_.embedding, true);
    if (const Name cap{"final_logit_softcapping", "final_logit_softcapping"}; settings_.has(cap))
      model_.logit_cap = static_cast<float>(settings_.positive(cap));
    return std::move(model_);
  }

 private:
  static Name shared_layers_key() { return {"attention.shared_kv_layers", "num_kv_shared_layers"}; }
  static void widen(int& width, int64_t to) { width = std::max(width, static_cast<int>(to)); }

  ModelShape& shape() { return model_.shape; }

  Name raw_name(const std::string& gguf, const std::string& safetensors) const {
    return {gguf, fmt::format("{}{}", multimodal_ ? kMultimodalPrefix : "model.", safetensors)};
  }
  Name name(const std::string& gguf, const std::string& safetensors) const {
    return raw_name(gguf + ".weight", safetensors + ".weight");
  }
  Name raw_layer_name(const std::string& gguf, const std::string& safetensors) const {
    return raw_name(fmt::format("blk.{}.{}", layer_, gguf),
                    fmt::format("layers.{}.{}", layer_, safetensors));
  }
  Name layer_name(const std::string& gguf, const std::string& safetensors) const {
    return raw_layer_name(gguf + ".weight", safetensors + ".weight");
  }

  NormWeight norm(const Name& name, int size) const {
    return {weights_.vector({{name, size}}), eps_};
  }
  NormWeight layer_norm(const char* gguf, const char* safetensors) const {
    return norm(layer_name(gguf, safetensors), hidden_size_);
  }

  void refuse_other_layers() const {
    refuse_other_activations(settings_);
    const char* not_causal = "lets tokens see later ones: this model does not generate text";
    if (const Name key{"", "use_bidirectional_attention"}; settings_.text(key, "") == "all")
      settings_.reject(key, not_causal);
    if (const Name key{"attention.causal", ""}; !settings_.flag(key, true))
      settings_.reject(key, not_causal);
  }

  void skip_vision_and_audio() const {
    for (const Name& prefix : {Name{"v.", "model.vision_"}, Name{"a.", "model.audio_"},
                               Name{"mm.", "model.embed_vision."}, Name{"", "model.embed_audio."}})
      weights_.skip_all(prefix);
  }

  void read_layer_embeddings() {
    const Name table = name("per_layer_token_embd", "embed_tokens_per_layer");
    const Name key{"embedding_length_per_layer_input", "hidden_size_per_layer_input"};
    const int hidden_size = settings_.count(key, weights_.has(table) ? 256 : 0);
    if (hidden_size == 0) return;
    if (int64_t{hidden_size} * layers_ > kWidest) settings_.reject(key, "is too large");
    const int all = hidden_size * layers_;
    model_.layer_embeddings = {
        .hidden_size = hidden_size,
        .table = weights_.token_matrix(all, {table, shape().vocab}),
        .projection = weights_.precise_matrix(
            hidden_size_, {{name("per_layer_model_proj", "per_layer_model_projection"), all}}),
        .norm = {weights_.vector(
                     {{name("per_layer_proj_norm", "per_layer_projection_norm"), hidden_size}}),
                 eps_ * static_cast<float>(hidden_size_)},
        .values = shape().add_carried(all)};
    widen(shape().projection_width, all);
    widen(shape().branch_width, all);
    widen(shape().activation_width, hidden_size);
  }

  void read_layer() {
    const Settings settings = settings_.of_layer(layer_);
    weights_.begin_layer(layer_);
    Layer& w = model_.layers.emplace_back();
    w.attention = read_attention(settings);
    w.ffn = read_feed_forward(settings);
    if (model_.layer_embeddings) w.injection = read_injection(*model_.layer_embeddings);
    if (const Name scale = raw_layer_name("layer_output_scale.weight", "layer_scalar");
        weights_.has(scale))
      w.scale = weights_.read_vector({scale, 1}).front();
  }

  // transformers makes the last layer global, whatever the list says.
  bool slides(const Settings& settings) const {
    const bool usually = layer_ % 6 != 5;
    if (gguf_) return settings.flag({"attention.sliding_window_pattern", ""}, usually);
    const Name key{"", "layer_types"};
    const std::string type = settings.text(key, usually ? "sliding_attention" : "full_attention");
    if (type != "sliding_attention" && type != "full_attention")
      settings.reject(key, fmt::format("has {}, which is not supported", quote(type)));
    return type == "sliding_attention" && layer_ != layers_ - 1;
  }

  // config.json has the global layers' own sizes either in per_layer_config or under other names.
  HeadShape read_heads(const Settings& settings, bool sliding) const {
    const bool renamed = !sliding && !settings.has({"", "per_layer_config"});
    const std::string suffix = sliding ? "_swa" : "";
    const Name size{"attention.key_length" + suffix, renamed ? "global_head_dim" : "head_dim"};
    const Name value_size{"attention.value_length" + suffix, ""};
    Name kv_heads{"attention.head_count_kv", "num_key_value_heads"};
    if (const Name own{"", "num_global_key_value_heads"};
        renamed && settings.has(own) && settings.flag({"", "attention_k_eq_v"}, false))
      kv_heads = own;
    const HeadShape heads{
        .heads = settings.size({"attention.head_count", "num_attention_heads"}),
        .kv_heads = settings.size(kv_heads),
        .size = settings.size(size, sliding ? 256 : 512),
        .window = sliding ? settings.size({"attention.sliding_window", "sliding_window"}) : 0};
    check_heads(settings, heads, kv_heads, size, value_size);
    return heads;
  }

  // A layer without a KV cache of its own shares that of the last layer of its kind that has one.
  void declare_attention(const HeadShape& heads) {
    if (target_ != nullptr) return attend_to_target(heads);
    LayerShape layer{.attention = shape().add_attention(heads)};
    if (layer_ >= cached_layers_) {
      for (int earlier = 0; earlier < cached_layers_; ++earlier)
        if (shape().layers[earlier].attention == layer.attention) layer.reads_layer = earlier;
      if (!layer.reads_layer)
        settings_.reject(shared_layers_key(),
                         fmt::format("leaves layer {} with no cache to read", layer_));
    }
    shape().layers.push_back(layer);
  }

  // An assistant's window counts the position of its query, which has no key yet.
  void attend_to_target(HeadShape heads) {
    std::optional<int> read;
    for (int index = 0; const LayerShape& layer : target_->layers) {
      HeadShape theirs = target_->attention[layer.attention.value_or(0)];
      theirs.heads = heads.heads;
      if (layer.owns_keys() && theirs == heads) read = index;
      ++index;
    }
    if (!read || heads.window == 1)
      refuse(settings_.path(),
             "no layer of the model has the KV heads, head size and window of layer {}: this "
             "drafter belongs to another model",
             layer_);
    heads.window = std::max(heads.window - 1, 0);
    shape().layers.push_back(
        {.attention = shape().add_attention(heads), .reads_target_layer = read});
  }

  AttentionWeights read_attention(const Settings& settings) {
    const bool sliding = slides(settings);
    const HeadShape heads = read_heads(settings, sliding);
    const HeadShard shard = weights_.shard().heads(heads);
    declare_attention(shard.own);
    const Rope rope = read_rope(settings, weights_, heads.size,
                                sliding ? RopeLayers::kSliding : RopeLayers::kGlobal);
    shape().context = rope.context;

    const int queries = heads.heads * heads.size;
    const int keys = heads.kv_heads * heads.size;
    const Name k = layer_name("attn_k", "self_attn.k_proj");
    const Name v = layer_name("attn_v", "self_attn.v_proj");
    const Name k_norm = layer_name("attn_k_norm", "self_attn.k_norm");
    const Name fused{layer_name("attn_qkv", "").gguf, ""};
    std::vector<Part> qkv = {{layer_name("attn_q", "self_attn.q_proj"), queries}};
    AttentionWeights w;
    w.norm = layer_norm("attn_norm", "input_layernorm");
    w.heads = {.q_norm = norm(layer_name("attn_q_norm", "self_attn.q_norm"), heads.size),
               .frequencies = weights_.constant(rope.frequencies),
               .rope_gain = rope.gain};
    const int64_t fused_rows = weights_.has(fused) ? weights_.rows_of(fused) : 0;
    if (layer_ < cached_layers_) {
      qkv.push_back({k, keys});
      // GGUF has no setting for K=V: the tensor is just absent.
      const bool has_v = weights_.has(v) || fused_rows > queries + keys;
      if (sliding || !settings.flag({"", "attention_k_eq_v"}, gguf_ && !has_v))
        qkv.push_back({v, keys});
      w.heads.k_norm = norm(k_norm, heads.size);
      w.heads.v_norm = {weights_.constant(std::vector(heads.size, 1.0F)), eps_};
    } else {
      for (const Name& unused : {k, v, k_norm}) weights_.skip(unused);
      if (fused_rows > queries) qkv.push_back({k, fused_rows - queries});
    }
    std::vector<HostMatrix> parts = weights_.take_parts(hidden_size_, qkv, fused);
    if (layer_ >= cached_layers_) parts.resize(1);
    w.qkv = weights_.precise_stack(std::move(parts));
    w.out = weights_.precise_matrix(
        queries, {{layer_name("attn_output", "self_attn.o_proj"), hidden_size_}});
    weights_.shard_attention(shard, w.qkv, w.out);
    w.post_norm = layer_norm("post_attention_norm", "post_attention_layernorm");
    widen(shape().projection_width, queries + 2 * keys);
    widen(shape().activation_width, queries);
    return w;
  }

  FeedForwardWeights read_feed_forward(const Settings& settings) {
    const bool doubled =
        layer_ >= cached_layers_ && settings.flag({"", "use_double_wide_mlp"}, false);
    const int hidden =
        settings.size({"feed_forward_length", "intermediate_size"}) * (doubled ? 2 : 1);
    FeedForwardWeights w;
    w.norm = layer_norm("ffn_norm", "pre_feedforward_layernorm");
    w.gate_up =
        weights_.gated_matrix(hidden_size_, {layer_name("ffn_gate", "mlp.gate_proj"), hidden},
                              {layer_name("ffn_up", "mlp.up_proj"), hidden}, kGelu);
    w.down =
        weights_.precise_matrix(hidden, {{layer_name("ffn_down", "mlp.down_proj"), hidden_size_}});
    weights_.shard_ffn(w.gate_up, w.down);
    w.post_norm = layer_norm("post_ffw_norm", "post_feedforward_layernorm");
    if (settings.flag({"", "enable_moe_block"}, settings.count({"expert_count", ""}, 0) > 0))
      w.experts = read_moe(settings);
    widen(shape().activation_width, hidden);
    return w;
  }

  ExpertWeights read_moe(const Settings& settings) {
    const ExpertShape experts = read_expert_shape(
        settings, hidden_size_, {.top_k = {"expert_used_count", "top_k_experts"}});
    std::vector<float> router_scale =
        weights_.read_vector({raw_layer_name("ffn_gate_inp.scale", "router.scale"), hidden_size_});
    for (float& scale : router_scale) scale /= std::sqrt(static_cast<float>(hidden_size_));
    if (model_.expert_sum.index < 0) model_.expert_sum = shape().add_tensor_workspace(hidden_size_);

    ExpertWeights w;
    w.router_norm = {weights_.constant(std::move(router_scale)), eps_};
    w.norm = layer_norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2");
    w.moe.router.matrix = weights_.float_matrix(
        hidden_size_, {{layer_name("ffn_gate_inp", "router.proj"), experts.count}});
    Name scales = raw_layer_name("ffn_gate_inp.per_expert_scale", "router.per_expert_scale");
    if (!weights_.has(scales))  // That is Ollama's name.
      scales.gguf = raw_layer_name("ffn_down_exps.scale", "").gguf;
    w.moe.router.expert_scales = weights_.vector({{scales, experts.count}});
    const Name prefix =
        raw_name(fmt::format("blk.{}", layer_), fmt::format("layers.{}.experts", layer_));
    w.moe.experts = read_experts(weights_, prefix, experts, kGelu);
    w.dense_post_norm = layer_norm("post_ffw_norm_1", "post_feedforward_layernorm_1");
    w.post_norm = layer_norm("post_ffw_norm_2", "post_feedforward_layernorm_2");
    return w;
  }

  InjectionWeights read_injection(const LayerEmbeddings& embeddings) const {
    const int hidden_size = embeddings.hidden_size;
    return {embeddings.values,
            weights_.precise_matrix(
                hidden_size_, {{layer_name("inp_gate", "per_layer_input_gate"), hidden_size}}),
            weights_.precise_matrix(hidden_size,
                                    {{layer_name("proj", "per_layer_projection"), hidden_size_}}),
            layer_norm("post_norm", "post_per_layer_input_norm")};
  }

  const Settings& settings_;
  WeightSet& weights_;
  const ModelShape* target_;
  bool gguf_, multimodal_;
  int hidden_size_, layers_;
  int cached_layers_;  // This many first layers have their own KV cache.
  float eps_;
  int layer_ = 0;
  Model model_;
};

}  // namespace

void refuse_other_activations(const Settings& settings) {
  const Name key{"", "hidden_activation"};
  if (const auto name = settings.text(key, "gelu_new");
      name != "gelu_pytorch_tanh" && name != "gelu_new")
    settings.reject(key,
                    fmt::format("is {}, and only gelu_pytorch_tanh is supported", quote(name)));
}

Model read_model(const Settings& settings, WeightSet& weights, const ModelShape* target) {
  return Reader(settings, weights, target).read();
}

}  // namespace tessera::gemma4
