// Qwen3-Next, 3.5, 3.6 and 3.8: the layers of layer.h, between an embedding and a norm.
#include "models/family.h"
#include "models/qwen35/layer.h"
#include "models/qwen35/mtp.h"

namespace tessera::qwen35 {
namespace {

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
      sublayers_.add_layer(layers_.emplace_back(read, config_).sequence);
    }
    output_norm_ = read.norm(read.global("output_norm.weight", "norm.weight"), config_.hidden_size);
    output_ = read.output(*embedding_);
  }

  const ModelShape& shape() const override { return shape_; }
  TokenTables token_tables() const override { return {embedding_, output_}; }

  Tensor embed(Step& s) const override { return s.embed(*embedding_); }

  Tensor layer(Step& s, int index, Tensor x) const override {
    return layers_[index].run(s, sublayers_, x);
  }

  NormWeight output_norm() const override { return output_norm_; }

  Tensor logits(Step& s, Tensor x) const override {
    return s.logits(s.rms_norm(x, output_norm_), *output_);
  }

  std::unique_ptr<Family> read_mtp_head(const Settings& settings,
                                        WeightSet& weights) const override {
    return read_mtp(settings, weights, {config_, shape_, token_tables(), output_norm_});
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

std::unique_ptr<tessera::Family> tessera::read_qwen3next(const Settings& settings,
                                                         WeightSet& weights) {
  return std::make_unique<qwen35::Qwen35>("qwen3next", settings, weights, qwen35::Variant::kNext);
}

std::unique_ptr<tessera::Family> tessera::read_qwen35moe(const Settings& settings,
                                                         WeightSet& weights) {
  return std::make_unique<qwen35::Qwen35>("qwen35moe", settings, weights,
                                          qwen35::Variant::kExperts);
}
