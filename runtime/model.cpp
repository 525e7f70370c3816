#include "runtime/model.h"

#include <cstdlib>

#include "models/drafters/dflash.h"
#include "models/drafters/eagle3.h"
#include "models/step/pooling.h"
#include "weights/file.h"

namespace tessera {
namespace {

constexpr int kMaxVocabularyPadding = 128;

// The file of an MTP head has its model's settings, but none of its layers.
bool is_only_a_head(const WeightSet& weights) {
  const auto has = [&](const char* gguf, const char* safetensors) {
    return weights.has_any({gguf, safetensors});
  };
  return (has("blk.", "mtp.") || has("mtp.", "")) && !has("blk.0.", "model.layers.") &&
         !has("", "layers.") && !has("", "model.language_model.");
}

bool drafts_blocks(std::optional<DrafterKind> kind) {
  return kind == DrafterKind::kDFlash || kind == DrafterKind::kDSpark;
}

// An MTP head may also be asked of a whole model's files. DFlash and DSpark share a format.
DrafterKind choose_kind(const ModelFiles& files, const WeightSet& weights,
                        const SpeculationOptions& options) {
  const std::optional<DrafterKind> declared = declared_kind(files), required = options.required;
  const bool head = !options.files || required == DrafterKind::kMtp || is_only_a_head(weights);
  const DrafterKind kind = declared.value_or(head ? DrafterKind::kMtp : DrafterKind::kModel);
  if (!required || required == kind) return kind;
  if (drafts_blocks(required) && drafts_blocks(kind)) return DrafterKind::kDSpark;
  if (required == DrafterKind::kModel)
    refuse(files.path(), "--spec-type draft-simple needs a whole second model, given with -md");
  if (!options.files)
    refuse(files.path(), "--spec-type {} needs such a drafter: -md PATH or -hfd REPO",
           type_name(*required));
  refuse(files.path(), "this drafter is of the type {}, and --spec-type asks for {}",
         type_name(kind), type_name(*required));
}

}  // namespace

Model::Model(const ModelFiles& files, const RunnerOptions& options, FamilyReader read,
             const Shard& shard)
    : weights(files, options.quantise, shard),
      family(read(Settings(files, options.rope, options.pooler), weights)),
      shape(family->shape()) {
  const SpeculationOptions& speculation = options.speculation;
  if (speculation.neural && speculation.max_drafts != 0 && !pools(shape.pooler))
    read_drafter(speculation.files ? *speculation.files : files, speculation);
  weights.shard_vocabulary();
  if (!drafter) return;
  drafter_shape_ = drafter->shape();
  drafter_shape_.vocab = shape.vocab;
  shape.attach(drafter_shape_);
}

void Model::read_drafter(const ModelFiles& files, const SpeculationOptions& options) {
  weights.begin_drafter(files);
  const DrafterKind kind = choose_kind(files, weights, options);
  const Settings settings(files);
  if (kind == DrafterKind::kModel) return read_draft_model(settings);
  if (kind == DrafterKind::kMtp) {
    drafter = family->read_mtp_head(settings, weights);
    if (!drafter && (options.files || options.required))
      refuse(files.path(), "it holds no MTP head for this {} model of {} layers", shape.family,
             shape.layer_count());
    return;
  }
  drafter = drafts_blocks(kind)
                ? read_dflash(settings, weights, *family, kind == DrafterKind::kDSpark)
                : read_eagle3(settings, weights, *family);
  weights.refuse_leftovers();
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
