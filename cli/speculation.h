// From the flags of speculative decoding to the drafters that a model is loaded with.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "cli/model.h"
#include "runtime/load.h"

namespace tessera::cli {

// What --spec-type lists.
struct DrafterTypes {
  bool none = false;
  bool lookup = false;
  std::set<DrafterKind> neural;
};

struct SpeculationFlags {
  std::optional<DrafterTypes> types;
  bool add_lookup = false;  // --spec-default
  std::string draft_path;   // -md. With -hfd, a file in that repository.
  std::string draft_repo;   // -hfd
  int min_drafts = 0;
  std::optional<int> max_drafts;
  float min_probability = 0;
};

// All but the drafter's files. Logs what it lowers, and throws FlagError for flags that
// contradict each other.
SpeculationOptions settle_speculation(const SpeculationFlags& flags);

// Calls `load` with `options` plus the files of the drafter that the flags name, or that the
// model's repository has. They are closed on return. If `load` fails with a drafter that no flag
// asked for, it is called again without.
void load_with_drafter(const SpeculationFlags& flags, const ModelSource& source,
                       const ModelFiles& model, RunnerOptions options,
                       const std::function<void(const RunnerOptions&)>& load);

}  // namespace tessera::cli
