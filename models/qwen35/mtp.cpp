#include "models/qwen35/mtp.h"

#include <fmt/format.h>

#include <algorithm>

#include "models/qwen35/layer.h"

namespace tessera::qwen35 {
namespace {

Name joining_matrix(const Reader& read) { return read.mtp_weight("eh_proj", "fc"); }

// A file of its own has the settings of the model that the head was trained with.
void check_same_model(const Settings& settings, const Config& model) {
  const auto require = [&](const Name& key, int wanted) {
    if (const int own = settings.count(key, wanted); own != wanted)
      settings.reject(key, fmt::format("is {}, and the model's is {}: this MTP head belongs to "
                                       "another model",
                                       own, wanted));
  };
  require({"embedding_length", "hidden_size"}, model.hidden_size);
  require({"expert_count", "num_experts"}, model.experts ? model.experts->count : 0);
}

class MtpHead final : public Family {
 public:
  MtpHead(Reader& read, WeightSet& weights, const MtpTarget& target)
      : shape_(describe("mtp", target.config)),
        sublayers_(target.config, shape_),
        layer_(read, target.config),
        target_norm_(target.output_norm) {
    const int width = shape_.hidden_size;
    shape_.vocab = target.shape.vocab;
    shape_.reads_hidden = true;
    sublayers_.add_layer(layer_.sequence).state_bytes = kept_hidden_bytes(width);
    shape_.projection_width = std::max(shape_.projection_width, 2 * width);
    shape_.activation_width = std::max(shape_.activation_width, 2 * width);

    join_ = weights.matrix(2 * width, {{joining_matrix(read), width}});
    embedding_norm_ = read.norm(read.mtp_weight("enorm", "pre_fc_norm_embedding"), width);
    hidden_norm_ = read.norm(read.mtp_weight("hnorm", "pre_fc_norm_hidden"), width);
    const Name norm = read.mtp_weight("shared_head_norm", "norm");
    output_norm_ = weights.has(norm) ? read.norm(norm, width) : target_norm_;

    const auto own_table = [&](const Name& name) {
      return weights.has(name) ? weights.token_matrix(width, {name, shape_.vocab}) : nullptr;
    };
    output_ = own_table(read.mtp_weight("shared_head_head", "lm_head"));
    if (output_ == nullptr) output_ = &target.output;
    embedding_ = own_table(read.mtp_weight("embed_tokens", "embed_tokens"));
    if (embedding_ == nullptr)
      embedding_ = target.output.tied_to ? &target.output : weights.tied_to(target.embedding);
  }

  const ModelShape& shape() const override { return shape_; }

  Tensor embed(Step& s) const override {
    const Tensor hidden = s.target_hidden();
    const Tensor joined = s.new_projection(2 * shape_.hidden_size);
    const Tensor embedded = s.embed(*embedding_);
    s.device().run(MtpInputOp{embedded, embedding_norm_.on_device(), hidden,
                              target_norm_.on_device(), hidden_norm_.on_device(), s.batch(),
                              s.state(), joined});
    if (hidden.data != nullptr) keep(s, hidden, target_norm_);
    return s.project(joined, *join_, embedded);
  }

  Tensor layer(Step& s, int /*index*/, Tensor x) const override {
    return layer_.run(s, sublayers_, x);
  }

  Tensor logits(Step& s, Tensor x) const override {
    keep(s, x, output_norm_);
    return s.logits(s.rms_norm(x, output_norm_), *output_);
  }

 private:
  static void keep(Step& s, Tensor x, const NormWeight& norm) {
    s.device().run(KeepHiddenOp{x, norm.on_device(), s.batch(), s.state()});
  }

  ModelShape shape_;
  Sublayers sublayers_;
  Layer layer_;
  NormWeight target_norm_, embedding_norm_, hidden_norm_, output_norm_;
  const MatrixWeight* embedding_ = nullptr;
  const MatrixWeight* join_ = nullptr;
  const MatrixWeight* output_ = nullptr;
};

}  // namespace

std::unique_ptr<Family> read_mtp(const Settings& settings, WeightSet& weights,
                                 const MtpTarget& target) {
  Reader read(settings, target.config, weights);
  read.begin_mtp_layer();
  if (!weights.has(joining_matrix(read))) return nullptr;
  check_same_model(settings, target.config);
  return std::make_unique<MtpHead>(read, weights, target);
}

}  // namespace tessera::qwen35
