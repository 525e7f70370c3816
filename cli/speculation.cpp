#include "cli/speculation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstring>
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

std::set<DrafterKind> allowed_kinds(const SpeculationFlags& flags) {
  if (flags.types && !flags.types->neural.empty()) return flags.types->neural;
  return {std::begin(kDrafterKinds), std::end(kDrafterKinds)};
}

// As HubModel::drafter_prefixes: their types, less "draft-".
std::vector<std::string> file_prefixes(const std::set<DrafterKind>& kinds) {
  std::vector<std::string> prefixes;
  for (const DrafterKind kind : kDrafterKinds)
    if (kind != DrafterKind::kModel && kinds.contains(kind))
      prefixes.emplace_back(std::strchr(type_name(kind), '-') + 1);
  return prefixes;
}

ModelFiles open_named_drafter(const SpeculationFlags& flags, const ModelSource& source,
                              const ModelCheck& check) {
  if (flags.draft_repo.empty()) return ModelFiles(flags.draft_path);
  const HubModel drafter{.name = flags.draft_repo,
                         .file = flags.draft_path,
                         .drafter_prefixes = file_prefixes(allowed_kinds(flags))};
  return ModelFiles(fetch_model(drafter, source.hub_settings(), check));
}

// Null unless the model comes from a repository that has a drafter for it, and lacks its own.
std::shared_ptr<const ModelFiles> open_sibling_drafter(const SpeculationFlags& flags,
                                                       const ModelSource& source,
                                                       const ModelFiles& model,
                                                       const ModelCheck& check) {
  std::set<DrafterKind> kinds = allowed_kinds(flags);
  if (source.hub.name.empty() || model.format() != FileFormat::kGguf ||
      (kinds.contains(DrafterKind::kMtp) && holds_mtp_head(model)))
    return nullptr;
  if (!takes_mtp_head(model)) kinds.erase(DrafterKind::kMtp);
  HubModel wanted = source.hub;
  wanted.drafter_prefixes = file_prefixes(kinds);
  const auto path = fetch_drafter(wanted, model.path(), source.hub_settings(), check);
  return path ? std::make_shared<ModelFiles>(*path) : nullptr;
}

}  // namespace

SpeculationOptions settle_speculation(const SpeculationFlags& flags) {
  const DrafterTypes types =
      flags.types.value_or(DrafterTypes{.lookup = true, .neural = allowed_kinds(flags)});
  if (types.none || flags.max_drafts == 0) return {};
  SpeculationOptions options{.lookup = types.lookup || flags.add_lookup,
                             .neural = !types.neural.empty() || names_drafter(flags),
                             .min_probability = flags.min_probability};
  if (types.neural.size() == 1) options.required = *types.neural.begin();
  if (options.required == DrafterKind::kModel && !names_drafter(flags))
    throw FlagError("--spec-type draft-simple needs a draft model: -md PATH or -hfd REPO");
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
    speculation.files = std::make_shared<ModelFiles>(open_named_drafter(flags, source, check));
    check(*speculation.files);
    return load(options);
  }

  speculation.files_by_default = true;
  std::string fault;
  try {
    speculation.files = open_sibling_drafter(flags, source, model, check);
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
  if (!fault.empty()) spdlog::warn("the repository's drafter is not used: {}", fault);
}

}  // namespace tessera::cli
