#include "models/qwen35/mtp.h"

#include <algorithm>

#include "models/drafters/target.h"
#include "models/qwen35/layer.h"

namespace tessera::qwen35 {
namespace {

Name joining_matrix(const Reader& read) { return read.mtp_weight("eh_proj", "fc"); }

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
    shape_.role.name = "an MTP head";
    sublayers_.add_layer(layer_.sequence).state_bytes = kept_hidden_bytes(width);
    shape_.projection_width = std::max(shape_.projection_width, 2 * width);
    shape_.activation_width = std::max(shape_.activation_width, 2 * width);

    join_ = weights.matrix(2 * width, {{joining_matrix(read), width}});
    embedding_norm_ = read.norm(read.mtp_weight("enorm", "pre_fc_norm_embedding"), width);
    hidden_norm_ = read.norm(read.mtp_weight("hnorm", "pre_fc_norm_hidden"), width);
    const Name norm = read.mtp_weight("shared_head_norm", "norm");
    output_norm_ = weights.has(norm) ? read.norm(norm, width) : target_norm_;
    tables_ = read_mtp_tables(read, weights, target.tables, shape_.vocab);
  }

  const ModelShape& shape() const override { return shape_; }

  Tensor embed(Step& s) const override {
    const Tensor hidden = s.target_hidden();
    const Tensor joined = s.new_projection(2 * shape_.hidden_size);
    const Tensor embedded = s.embed(*tables_.embedding);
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
    return s.logits(s.rms_norm(x, output_norm_), *tables_.output);
  }

 private:
  static void keep(Step& s, Tensor x, const NormWeight& norm) {
    s.device().run(KeepHiddenOp{x, norm.on_device(), s.batch(), s.state()});
  }

  ModelShape shape_;
  Sublayers sublayers_;
  Layer layer_;
  NormWeight target_norm_, embedding_norm_, hidden_norm_, output_norm_;
  TokenTables tables_;
  const MatrixWeight* join_ = nullptr;
};

}  // namespace

void check_same_model(const Settings& settings, const Config& model) {
  require_same(settings, {"embedding_length", "hidden_size"}, model.hidden_size);
  require_same(settings, {"expert_count", "num_experts"}, model.experts ? model.experts->count : 0);
}

TokenTables read_mtp_tables(const Reader& read, WeightSet& weights, const TokenTables& target,
                            int vocab) {
  return read_token_tables(weights, target, vocab, read.mtp_weight("embed_tokens", "embed_tokens"),
                           read.mtp_weight("shared_head_head", "lm_head"));
}

std::unique_ptr<Family> read_mtp(const Settings& settings, WeightSet& weights,
                                 const MtpTarget& target) {
  Reader read(settings, target.config, weights);
  read.begin_mtp_layer();
  if (!weights.has(joining_matrix(read))) return nullptr;
  check_same_model(settings, target.config);
  return std::make_unique<MtpHead>(read, weights, target);
}

}  // namespace tessera::qwen35
