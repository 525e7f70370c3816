// gpt-oss. With N for RMSNorm, and a bias on every projection and on the router:
//
//   h = N(x);  x += Wo attention(rope(Wq h), rope(Wk h), Wv h)     with a sink for each head
//   h = N(x);  x += MoE(h)                                         see HostExpert::biases
//
// Every other layer has a sliding window.
#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/ffn.h"
#include "weights/file.h"

namespace tessera {
namespace {

struct Layer : SelfAttention, Ffn {
  NormWeight attention_norm;
  const VectorWeight* sinks = nullptr;
  const VectorWeight* attention_bias = nullptr;
};

Activation read_activation(const Settings& settings) {
  if (const Name slope{"", "swiglu_alpha"};
      static_cast<float>(settings.positive(slope, kBiasedSlope)) != kBiasedSlope)
    settings.reject(slope, fmt::format("is not {}, which alone is supported", kBiasedSlope));
  const Name key{"", "swiglu_limit"};
  const auto limit = static_cast<float>(settings.positive(key, 7));
  if (limit > kMaxBiasedLimit) settings.reject(key, fmt::format("is above {}", kMaxBiasedLimit));
  return {.limit = limit};
}

// In safetensors, the gate's and up's alternate.
std::vector<float> read_expert_biases(WeightSet& weights, const Name& prefix, ExpertShape shape) {
  const size_t width = shape.intermediate_size, hidden_size = shape.hidden_size;
  const auto read = [&](const std::string& part, size_t size) {
    return weights.read_array(within(prefix, "ffn_" + part + "_exps.bias", part + "_proj_bias"),
                              {shape.count, static_cast<int64_t>(size)});
  };
  const bool fused = weights.has(within(prefix, "", "gate_up_proj_bias"));
  const std::vector<float> gates = fused ? read("gate_up", 2 * width) : read("gate", width);
  const std::vector<float> ups = fused ? gates : read("up", width);
  const std::vector<float> downs = read("down", hidden_size);
  std::vector<float> all;
  for (size_t expert = 0; std::cmp_less(expert, shape.count); ++expert) {
    const size_t first = expert * width;
    for (size_t i = first; i < first + width; ++i) all.push_back(gates[fused ? 2 * i : i]);
    for (size_t i = first; i < first + width; ++i) all.push_back(ups[fused ? 2 * i + 1 : i]);
    for (size_t i = 0; i < hidden_size; ++i) all.push_back(downs[expert * hidden_size + i]);
  }
  return all;
}

Moe read_moe(const Settings& settings, WeightSet& weights, const Name& prefix, int hidden_size) {
  const ExpertShape shape =
      read_expert_shape(settings, hidden_size,
                        {.intermediate_size = {"expert_feed_forward_length", "intermediate_size"}});
  const Name matrix = within(prefix, "ffn_gate_inp.weight", "mlp.router.weight");
  const Name bias = within(prefix, "ffn_gate_inp.bias", "mlp.router.bias");
  const Name experts = within(prefix, "", "mlp.experts");
  return {{.matrix = weights.float_matrix(hidden_size, {{matrix, shape.count}}),
           .logit_bias = weights.vector({{bias, shape.count}})},
          read_experts(weights, experts, shape, read_activation(settings),
                       read_expert_biases(weights, experts, shape))};
}

class GptOss final : public Decoder {
 public:
  GptOss(const Settings& settings, WeightSet& weights) {
    const int width = settings.size({"embedding_length", "hidden_size"});
    const HeadShape heads = read_heads(settings, 64);
    const AttentionReader attention{weights, heads, width,
                                    read_rope(settings, weights, heads.size)};
    const NormReader norm = norm_reader(settings, weights);
    const HeadShard shard = weights.shard().heads(heads);
    const Columns own_heads{shard.queries.first / heads.size, shard.own.heads};
    const int window = settings.count({"attention.sliding_window", "sliding_window"}, 0);
    shape_ = attention.describe("gpt-oss");
    shape_.attention.clear();

    read_embedding(weights, "model.embed_tokens.weight");
    for (int index = 0; index < settings.size({"block_count", "num_hidden_layers"}); ++index) {
      weights.begin_layer(index);
      const Name prefix = layer_prefix("model.", index);
      Layer& w =
          layers_.emplace_back(Layer{attention.read(within(prefix, "", "self_attn"), width)});
      w.attention_norm = norm(within(prefix, "attn_norm.weight", "input_layernorm.weight"), width);
      const Name sinks = within(prefix, "attn_sinks.weight", "self_attn.sinks");
      w.sinks =
          weights.learned(select_rows(weights.read_vector({sinks, heads.heads}), {&own_heads, 1}));
      if (const Name bias = within(prefix, "attn_output.bias", "self_attn.o_proj.bias");
          weights.has(bias))
        w.attention_bias = weights.vector({{bias, width}});
      w.ffn_norm = norm(
          within(prefix, "post_attention_norm.weight", "post_attention_layernorm.weight"), width);
      w.moe = read_moe(settings, weights, prefix, width);

      HeadShape own = shard.own;
      if (window < shape_.context && has_window(settings, index).value_or(index % 2 == 0))
        own.window = window;
      shape_.layers.push_back({.attention = shape_.add_attention(own)});
    }
    read_head(settings, weights, norm({"output_norm.weight", "model.norm.weight"}, width), false);
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const Layer& w = layers_[index];
    const Tensor projected = s.project(s.rms_norm(x, w.attention_norm), *w.qkv);
    const Activations attended =
        s.rotate_and_attend(projected, w.heads, {w.attention.scale, address_of(w.sinks)});
    if (!s.output_is_needed()) return x;
    if (w.attention_bias != nullptr) s.device().run(AddBiasOp{x, address_of(w.attention_bias)});
    s.add_projection(x, attended, *w.attention_out);
    return w.feed_forward(s, x);
  }

 private:
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Family> read_gpt_oss(const Settings& settings, WeightSet& weights) {
  return std::make_unique<GptOss>(settings, weights);
}

}  // namespace tessera
