// LFM2 and LFM2.5, dense and MoE. With N for RMSNorm, a layer begins with one of
//
//   h = N(x);  x += Wo attention(rope(N(Wq h)), rope(N(Wk h)), Wv h)
//   h = N(x);  b, c, u = Win h;  x += Wout (c * conv(b * u))
//
// and ends with a gated FFN, or with an MoE that routes by sigmoid scores.
#include "models/layers/attention.h"
#include "models/layers/decoder.h"
#include "models/layers/ffn.h"
#include "weights/file.h"

namespace tessera {
namespace {

struct Convolution {
  const MatrixWeight* in = nullptr;
  const VectorWeight* kernel = nullptr;
  const MatrixWeight* out = nullptr;
};

struct Layer : Ffn {
  NormWeight mixer_norm;
  std::optional<SelfAttention> attention;
  Convolution convolution;  // Without attention.
};

Name convolution_input(const Name& prefix) {
  return within(prefix, "shortconv.in_proj.weight", "conv.in_proj.weight");
}

Convolution read_convolution(WeightSet& weights, const Name& prefix, int width, Columns own) {
  const Name kernel = within(prefix, "shortconv.conv.weight", "conv.conv.weight");
  const Name out = within(prefix, "shortconv.out_proj.weight", "conv.out_proj.weight");
  const Convolution w{weights.matrix(width, {{convolution_input(prefix), int64_t{3} * width}}),
                      weights.learned(select_rows(read_taps(weights, kernel, width, kShortConvTaps),
                                                  {&own, 1}, kShortConvTaps)),
                      weights.matrix(width, {{out, width}})};
  weights.shard_outputs(w.in, {own, own.after(width), own.after(2 * width)});
  weights.shard_inputs(w.out, {own});
  return w;
}

class Lfm2 final : public Decoder {
 public:
  Lfm2(const Settings& settings, WeightSet& weights) {
    constexpr int kBlock = 32;  // Ranks share the convolution's columns in whole blocks.
    const Name hidden_size{"embedding_length", "hidden_size"};
    const int width = settings.size(hidden_size);
    if (width % kBlock != 0) settings.reject(hidden_size, "is not a multiple of 32");
    if (const Name window{"attention.sliding_window", "sliding_window"};
        settings.count(window, 0) > 0)
      settings.reject(window, "is set, which is not supported");
    const Settings with_base = settings.with_defaults(R"({"rope_theta": 1e6})");
    const HeadShape heads = read_hybrid_heads(settings);
    const AttentionReader attention{.weights = weights,
                                    .heads = heads,
                                    .hidden_size = width,
                                    .rope = read_rope(with_base, weights, heads.size),
                                    .out_name = "out_proj"};
    const NormReader norm = norm_reader(settings, weights, "norm_eps");
    channels_ = weights.shard().part(width / kBlock, kBlock, "blocks of channels").times(kBlock);
    shape_ = attention.describe(settings.architecture() == "lfm2" ? "lfm2" : "lfm2moe");
    shape_.projection_width = std::max(shape_.projection_width, 3 * channels_.count);

    read_embedding(weights, "model.embed_tokens.weight");
    for (int index = 0; index < settings.size({"block_count", "num_hidden_layers"}); ++index) {
      weights.begin_layer(index);
      const Name prefix = layer_prefix("model.", index);
      Layer& w = layers_.emplace_back();
      w.mixer_norm = norm(within(prefix, "attn_norm.weight", "operator_norm.weight"), width);
      if (weights.has(convolution_input(prefix))) {
        w.convolution = read_convolution(weights, prefix, width, channels_);
        shape_.layers.push_back({.attention = std::nullopt,
                                 .state_bytes = short_conv_state_bytes(channels_.count),
                                 .log_bytes = short_conv_log_bytes(channels_.count)});
      } else {
        const Name block = within(prefix, "", "self_attn");
        HeadWeights& own = w.attention.emplace(attention.read(block, width)).heads;
        own.q_norm = norm(within(block, "attn_q_norm.weight", "q_layernorm.weight"), heads.size);
        own.k_norm = norm(within(block, "attn_k_norm.weight", "k_layernorm.weight"), heads.size);
        shape_.layers.emplace_back();
      }
      w.ffn_norm = norm(within(prefix, "ffn_norm.weight", "ffn_norm.weight"), width);
      read_ffn(settings, weights, within(prefix, "", "feed_forward"), w);
    }
    read_head(settings, weights,
              norm({"token_embd_norm.weight", "model.embedding_norm.weight"}, width), true);
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const Layer& w = layers_[index];
    const Normed h = s.rms_norm(x, w.mixer_norm);
    if (w.attention)
      w.attention->attend(s, s.project(h, *w.attention->qkv), x);
    else
      convolve(s, s.project(h, *w.convolution.in), w.convolution, x);
    return w.feed_forward(s, x);
  }

 private:
  // The dense width follows from several settings, so it is taken from the tensor.
  void read_ffn(const Settings& settings, WeightSet& weights, const Name& block, Ffn& w) {
    if (is_dense_ffn(weights, block)) {
      const int width = weights.rows_of(within(block, "ffn_up.weight", "w3.weight"));
      shape_.activation_width = std::max(shape_.activation_width, width);
      return w.read_gated(weights, block, shape_.hidden_size, width);
    }
    const ExpertShape experts = read_expert_shape(settings, shape_.hidden_size);
    w.moe = {read_sigmoid_router(settings, weights, block, experts),
             read_experts(weights, within(block, "", "experts"), experts)};
  }

  void convolve(Step& s, Tensor bcx, const Convolution& w, Tensor x) const {
    const Activations mixed = s.new_activations(channels_.count);
    s.device().run(ShortConvOp{bcx, address_of(w.kernel), s.state(), s.batch(), mixed});
    if (s.output_is_needed()) s.add_projection(x, mixed, *w.out);
  }

  Columns channels_;  // This rank's.
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Family> read_lfm2(const Settings& settings, WeightSet& weights) {
  return std::make_unique<Lfm2>(settings, weights);
}

}  // namespace tessera
