#include "models/deepseek4/mtp.h"

#include "models/deepseek4/layers.h"
#include "models/drafters/target.h"

namespace tessera::deepseek4 {
namespace {

class MtpHead final : public Family {
 public:
  MtpHead(const Settings& settings, WeightSet& weights, const Config& config, const MtpWeights& own)
      : weights_(own.model),
        layers_(config, weights_),
        input_(settings, weights, own.input, layers_.shape()) {}

  const ModelShape& shape() const override { return layers_.shape(); }

  Tensor embed(Step& s) const override {
    layers_.fill_rope_tables(s);
    return input_.run(s, layers_.streams(s, {}));
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const Tensor merged = layers_.run(s, index, x, false);
    if (s.output_is_needed()) StreamInput::keep(s, x);
    return merged;
  }

  Tensor logits(Step& s, Tensor x) const override { return layers_.logits(s, x); }

 private:
  Weights weights_;
  Layers layers_;
  StreamInput input_;
};

}  // namespace

std::unique_ptr<Family> read_mtp(const Settings& settings, WeightSet& weights, const Config& config,
                                 const Weights& target) {
  if (!settings.architecture().starts_with("deepseek")) return nullptr;
  require_same(settings, {"embedding_length", "hidden_size"}, config.hidden_size);
  const std::optional<MtpWeights> own = read_mtp_weights(config, weights, target);
  return own ? std::make_unique<MtpHead>(settings, weights, config, *own) : nullptr;
}

}  // namespace tessera::deepseek4
