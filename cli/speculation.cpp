#include "cli/speculation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "cli/drafter_files.h"
#include "runtime/placement/plan.h"

namespace tessera::cli {
namespace {

bool names_drafter(const SpeculationFlags& flags) {
  return !flags.draft_path.empty() || !flags.draft_repo.empty();
}

void settle_lengths(const SpeculationFlags& flags, SpeculationOptions& options) {
  const int least = flags.min_drafts;
  const std::optional<int> most = flags.max_drafts;
  if (most && least > *most)
    throw FlagError(
        fmt::format("--spec-draft-n-min {} is above --spec-draft-n-max {}", least, *most));
  if (most) options.max_drafts = std::min(*most, kMaxDrafts);
  // Lowering both to the limit would fix a length that was meant to adapt.
  options.min_drafts = std::min(least, least == most ? kMaxDrafts : kMaxDrafts - 1);
  const auto note = [](const char* flag, int given, int used) {
    if (used < given)
      spdlog::info("{} {} is lowered to {}: a draft has at most {} tokens", flag, given, used,
                   kMaxDrafts);
  };
  if (most) note("--spec-draft-n-max", *most, options.max_drafts.value_or(*most));
  note("--spec-draft-n-min", least, options.min_drafts);
}

ModelFiles open_named_drafter(const SpeculationFlags& flags, const SpeculationOptions& options,
                              const ModelSource& source, const ModelCheck& check) {
  if (flags.draft_repo.empty()) return ModelFiles(flags.draft_path);
  const HubModel drafter{.name = flags.draft_repo,
                         .file = flags.draft_path,
                         .prefer_mtp_head = options.required != DrafterKind::kModel};
  return ModelFiles(fetch_model(drafter, source.hub_settings(), check));
}

// Null unless the model comes from a repository that has a head for it, and could draft with one.
std::shared_ptr<const ModelFiles> open_sibling_head(const ModelSource& source,
                                                    const ModelFiles& model,
                                                    const ModelCheck& check) {
  if (source.hub.name.empty() || !takes_mtp_head(model) || holds_mtp_head(model)) return nullptr;
  const auto path = fetch_mtp_head(source.hub, model.path(), source.hub_settings(), check);
  return path ? std::make_shared<ModelFiles>(*path) : nullptr;
}

}  // namespace

SpeculationOptions settle_speculation(const SpeculationFlags& flags) {
  if (!flags.ignored.empty())
    spdlog::info(
        "ignoring {}: a drafter runs with the model's device and settings, and lookup tunes itself",
        fmt::join(flags.ignored, ", "));
  const DrafterTypes types =
      flags.types.value_or(DrafterTypes{.lookup = true, .mtp = true, .model = true});
  if (types.none || flags.max_drafts == 0) return {};
  if (types.model && !types.mtp && !names_drafter(flags))
    throw FlagError("--spec-type draft-simple needs a draft model: -md PATH or -hfd REPO");

  SpeculationOptions options{.lookup = types.lookup || flags.add_lookup,
                             .neural = types.mtp || names_drafter(flags),
                             .min_probability = flags.min_probability};
  if (types.mtp != types.model)
    options.required = types.mtp ? DrafterKind::kMtp : DrafterKind::kModel;
  settle_lengths(flags, options);
  return options;
}

void load_with_drafter(const SpeculationFlags& flags, const ModelSource& source,
                       const ModelFiles& model, RunnerOptions options,
                       const std::function<void(const RunnerOptions&)>& load) {
  SpeculationOptions& speculation = options.speculation;
  if (!speculation.neural) return load(options);
  const ModelCheck check = [&model](const ModelFiles& drafter) { check_drafter(drafter, model); };
  if (names_drafter(flags)) {
    speculation.files =
        std::make_shared<ModelFiles>(open_named_drafter(flags, speculation, source, check));
    check(*speculation.files);
    return load(options);
  }

  speculation.files_by_default = true;
  std::string fault;
  try {
    speculation.files = open_sibling_head(source, model, check);
    if (speculation.files) {
      check(*speculation.files);
      return load(options);
    }
  } catch (const std::runtime_error& error) {
    if (speculation.required) throw;
    fault = error.what();
  }
  speculation.files.reset();
  load(options);
  if (!fault.empty()) spdlog::warn("the repository's MTP head is not used: {}", fault);
}

}  // namespace tessera::cli
