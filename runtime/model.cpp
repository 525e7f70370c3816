#include "runtime/model.h"

#include <cstdlib>

#include "weights/file.h"

namespace tessera {
namespace {

constexpr int kMaxVocabularyPadding = 128;

// The file of an MTP head has its model's settings, but none of its layers.
bool is_only_a_head(const WeightSet& weights) {
  const Name layers{"blk.0.", "model.layers."}, multimodal_layers{"", "model.language_model."};
  const Name head{"blk.", "mtp."};
  return weights.has_any(head) && !weights.has_any(layers) && !weights.has_any(multimodal_layers);
}

}  // namespace

Model::Model(const ModelFiles& files, const RunnerOptions& options, FamilyReader read)
    : weights(files, options.quantise),
      family(read(Settings(files, options.rope), weights)),
      shape(family->shape()) {
  const SpeculationOptions& speculation = options.speculation;
  if (!speculation.neural || speculation.max_drafts == 0) return;
  read_drafter(speculation.files ? *speculation.files : files, speculation);
  if (!drafter) return;
  drafter_shape_ = drafter->shape();
  drafter_shape_.vocab = shape.vocab;
  shape.drafter = &drafter_shape_;
}

void Model::read_drafter(const ModelFiles& files, const SpeculationOptions& options) {
  weights.begin_drafter(files);
  const Settings settings(files);
  const bool head_wanted = options.required == DrafterKind::kMtp;
  if (options.files && !head_wanted && !is_only_a_head(weights)) return read_draft_model(settings);
  if (options.required == DrafterKind::kModel)
    refuse(files.path(), "--spec-type draft-simple needs a whole second model, given with -md");
  drafter = family->read_mtp_head(settings, weights);
  if (!drafter && (options.files || head_wanted))
    refuse(files.path(),
           "it holds no MTP head for this {} model of {} layers; tessera drafts with the heads of "
           "Qwen3.5 to 3.8",
           shape.family, shape.layer_count());
}

void Model::read_draft_model(const Settings& settings) {
  drafter = read_family(settings, weights);
  const ModelShape& own = drafter->shape();
  if (std::abs(own.vocab - shape.vocab) > std::min(kMaxVocabularyPadding, own.vocab))
    refuse(settings.path(), "the draft model has {} tokens, and the model {}", own.vocab,
           shape.vocab);
  if (!own.host_tables.empty())
    refuse(settings.path(), "a {} model cannot be a draft model", own.family);
  weights.resize_drafter_vocabulary(shape.vocab);
}

float Model::draft_step_cost() const {
  if (!drafter) return 0;
  // An LM head has about a byte for each weight.
  const auto bytes = [&](const ModelShape& own, bool drafts) {
    return static_cast<float>(weights.bytes_per_token(drafts) +
                              static_cast<size_t>(own.vocab) * own.hidden_size);
  };
  return bytes(drafter_shape_, true) / bytes(shape, false);
}

}  // namespace tessera
