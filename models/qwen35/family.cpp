// Qwen3.5, 3.6 and 3.8, with the sublayers of sublayers.h. With N for RMSNorm:
//
//   x += delta_net(N(x)), or in every fourth layer attention(N(x))
//   h = N(x);  x += Wdown (silu(Wgate h) * Wup h), or experts(h)
#include "models/family.h"
#include "models/qwen35/sublayers.h"

namespace tessera::qwen35 {
namespace {

struct Layer {
  NormWeight sequence_norm;
  SequenceWeights sequence;
  NormWeight ffn_norm;
  FeedForwardWeights ffn;
};

class Qwen35 final : public Family {
 public:
  Qwen35(const char* family, const Settings& settings, WeightSet& weights, Variant variant)
      : config_(read_config(settings, weights, variant)),
        shape_(describe(family, config_)),
        sublayers_(config_, shape_) {
    Reader read(settings, config_, weights);
    shape_.vocab = read.vocab();
    embedding_ = read.embedding();
    for (int index = 0; index < config_.layers(); ++index) {
      read.begin_layer(index);
      layers_.push_back(
          {read.norm(read.weight("attn_norm", "input_layernorm"), config_.hidden_size),
           read.sequence(),
           read.norm(read.weight("post_attention_norm", "post_attention_layernorm"),
                     config_.hidden_size),
           read.feed_forward()});
      sublayers_.add_layer(layers_.back().sequence);
    }
    output_norm_ = read.norm(read.global("output_norm.weight", "norm.weight"), config_.hidden_size);
    output_ = read.output(*embedding_);
  }

  const ModelShape& shape() const override { return shape_; }

  Tensor embed(Step& s) const override { return s.embed(*embedding_); }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const Layer& w = layers_[index];
    const Tensor in = s.project(s.rms_norm(x, w.sequence_norm), *w.sequence.in);
    const std::optional<Activations> mixed = sublayers_.mix_tokens(s, in, w.sequence);
    if (!mixed) return x;
    s.add_projection(x, *mixed, *w.sequence.out);

    x = s.needed_rows(x);
    const Normed h = s.rms_norm(x, w.ffn_norm);
    if (w.ffn.routed)
      sublayers_.experts(s, h, w.ffn, x, Write::kAdd);
    else
      s.add_projection(x, s.gated_linear(h, *w.ffn.gate_up), *w.ffn.down);
    return x;
  }

  Tensor logits(Step& s, Tensor x) const override {
    return s.logits(s.rms_norm(x, output_norm_), *output_);
  }

 private:
  Config config_;
  ModelShape shape_;
  Sublayers sublayers_;

  const MatrixWeight* embedding_ = nullptr;
  std::vector<Layer> layers_;
  NormWeight output_norm_;
  const MatrixWeight* output_ = nullptr;
};

}  // namespace
}  // namespace tessera::qwen35

std::unique_ptr<tessera::Family> tessera::read_qwen35(const Settings& settings,
                                                      WeightSet& weights) {
  return std::make_unique<qwen35::Qwen35>("qwen35", settings, weights, qwen35::Variant::kDense);
}

std::unique_ptr<tessera::Family> tessera::read_qwen35moe(const Settings& settings,
                                                         WeightSet& weights) {
  return std::make_unique<qwen35::Qwen35>("qwen35moe", settings, weights,
                                          qwen35::Variant::kExperts);
}
