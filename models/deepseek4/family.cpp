// DeepSeek-V4: the layers of layers.h, after an embedding.
#include "models/family.h"
#include "models/deepseek4/layers.h"
#include "models/deepseek4/mtp.h"

namespace tessera::deepseek4 {
namespace {

class DeepSeek4 final : public Family {
 public:
  DeepSeek4(const Settings& settings, WeightSet& weights)
      : config_(read_config(settings, weights)),
        weights_(read_weights(config_, weights)),
        layers_(config_, weights_) {}

  const ModelShape& shape() const override { return layers_.shape(); }

  // The first layer initialises the residual streams from the embedding, in their branch.
  Tensor embed(Step& s) const override {
    const Tensor x = s.new_residual(shape().residual_width);
    s.embed(*weights_.embedding, 1, layers_.streams(s, x).branch);
    layers_.fill_rope_tables(s);
    return x;
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    return layers_.run(s, index, x, index == 0);
  }

  Tensor logits(Step& s, Tensor x) const override { return layers_.logits(s, x); }

  std::unique_ptr<Family> read_mtp_head(const Settings& settings,
                                        WeightSet& weights) const override {
    return read_mtp(settings, weights, config_, weights_);
  }

 private:
  Config config_;
  Weights weights_;
  Layers layers_;
};

}  // namespace
}  // namespace tessera::deepseek4

std::unique_ptr<tessera::Family> tessera::read_deepseek4(const Settings& settings,
                                                         WeightSet& weights) {
  return std::make_unique<deepseek4::DeepSeek4>(settings, weights);
}
