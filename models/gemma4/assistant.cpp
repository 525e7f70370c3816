#include "models/gemma4/assistant.h"

#include <algorithm>

#include "models/drafters/target.h"
#include "models/gemma4/layer.h"

namespace tessera::gemma4 {
namespace {

class Assistant final : public Family {
 public:
  Assistant(const Settings& settings, WeightSet& weights, const Model& target,
            const TokenTables& tables)
      : model_(read_model(settings, weights, &target.shape)),
        target_width_(target.shape.hidden_size),
        target_norm_(target.output_norm),
        target_tables_(read_token_tables(weights, tables, target.shape.vocab, {})) {
    ModelShape& shape = model_.shape;
    shape.reads_hidden = true;
    shape.role = {.name = "an MTP head",
                  .has_cache = false,
                  .masks = std::vector(shape.attention.size(), DraftMask::kEarlierKeys)};
    shape.layers.front().state_bytes = kept_hidden_bytes(target_width_);
    shape.projection_width = std::max(shape.projection_width, 2 * target_width_);
    shape.branch_width = std::max(shape.branch_width, target_width_);
    shape.activation_width = std::max(shape.activation_width, 2 * target_width_);
    pre_projection_ = weights.matrix(
        2 * target_width_,
        {{{"nextn.pre_projection.weight", "pre_projection.weight"}, shape.hidden_size}});
    post_projection_ = weights.matrix(
        shape.hidden_size,
        {{{"nextn.post_projection.weight", "post_projection.weight"}, target_width_}});
    // A shortcut to the likeliest logits.
    weights.skip_all({"masked_embd_", "masked_embedding."});
    weights.refuse_leftovers();
  }

  const ModelShape& shape() const override { return model_.shape; }

  Tensor embed(Step& s) const override {
    if (!s.output_is_needed()) {
      if (const Tensor hidden = s.target_hidden(); hidden.data != nullptr)
        s.device().run(
            KeepHiddenOp{hidden, target_norm_.on_device(), s.batch(), s.state(0), s.target_rows()});
      return {};
    }
    const Tensor embedded = s.embed(*target_tables_.embedding, target_tables_.embedding_scale,
                                    s.new_branch(target_width_));
    const Tensor joined = s.new_projection(2 * target_width_);
    s.device().run(MtpInputOp{embedded, {}, {}, {}, {}, s.batch(), s.state(0), joined});
    return s.project(joined, *pre_projection_, s.new_residual(shape().hidden_size));
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    return s.output_is_needed() ? run_layer(s, model_, index, x) : x;
  }

  // The position stays, so the next step finds h where this one did.
  Tensor logits(Step& s, Tensor x) const override {
    const Tensor hidden = s.project(s.rms_norm(x, model_.output_norm), *post_projection_);
    s.device().run(KeepHiddenOp{.x = hidden, .batch = s.batch(), .state = s.state(0), .shift = -1});
    return s.logits(s.rms_norm(x, model_.output_norm), *model_.output);
  }

 private:
  Model model_;
  int target_width_;
  NormWeight target_norm_;
  TokenTables target_tables_;
  const MatrixWeight* pre_projection_ = nullptr;
  const MatrixWeight* post_projection_ = nullptr;
};

}  // namespace

std::unique_ptr<Family> read_assistant(const Settings& settings, WeightSet& weights,
                                       const Model& target, const TokenTables& tables) {
  if (!settings.architecture().ends_with("assistant")) return nullptr;
  require_same(settings, {"embedding_length_out", "backbone_hidden_size"},
               target.shape.hidden_size);
  return std::make_unique<Assistant>(settings, weights, target, tables);
}

}  // namespace tessera::gemma4
