#include "cli/flags/speculation_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "cli/flags/flags.h"

namespace tessera::cli {
namespace {

constexpr std::string_view kLookupTypes[] = {"ngram-simple", "ngram-map-k", "ngram-map-k4v",
                                             "ngram-mod", "ngram-cache"};

// llama-server's flags for placing a drafter and for tuning its n-gram drafters. Here a drafter is
// on the device that samples, with the model's threads and cache types, and lookup tunes itself.
constexpr const char* kIdleOptions[] = {
    "--spec-draft-ngl,--gpu-layers-draft,--n-gpu-layers-draft",
    "--spec-draft-device,--device-draft",
    "--spec-draft-type-k,--cache-type-k-draft",
    "--spec-draft-type-v,--cache-type-v-draft",
    "--spec-draft-threads,--threads-draft",
    "--spec-draft-threads-batch,--threads-batch-draft",
    "--spec-draft-override-tensor,--override-tensor-draft",
    "--spec-draft-n-cpu-moe,--spec-draft-ncmoe,--n-cpu-moe-draft",
    "--spec-draft-p-split,--draft-p-split",
    "--ctx-size-draft",
    "--spec-ngram-mod-n-match",
    "--spec-ngram-mod-n-min",
    "--spec-ngram-mod-n-max",
};
constexpr const char* kIdleSwitches[] = {"--spec-draft-cpu-moe,--cpu-moe-draft",
                                         "--spec-draft-backend-sampling",
                                         "--no-spec-draft-backend-sampling"};

void note_type(const std::string& type, DrafterTypes& types) {
  const auto* kind =
      std::ranges::find(kDrafterKinds, type == "mtp" ? "draft-mtp" : type, type_name);
  if (type == "none") {
    types.none = true;
  } else if (kind != std::end(kDrafterKinds)) {
    types.neural.insert(*kind);
  } else if (std::ranges::count(kLookupTypes, type) > 0) {
    types.lookup = true;
  } else {
    throw CLI::ValidationError(
        "--spec-type",
        fmt::format("{} is not a type; use draft-mtp (an MTP head), draft-dflash, draft-dspark, "
                    "draft-eagle3, draft-simple (a draft model), ngram-mod (lookup) or none",
                    quote(type)));
  }
}

void add_type_flag(CLI::App& command, SpeculationFlags& flags) {
  const auto read = [&flags](const std::vector<std::string>& list) {
    DrafterTypes& types = flags.types.emplace();
    for (const std::string& type : list)
      note_type(CLI::detail::to_lower(CLI::detail::trim_copy(type)), types);
  };
  with_variable(command.add_option_function<std::vector<std::string>>(
                    "--spec-type", read,
                    "draft-{mtp,dflash,dspark,eagle3,simple}, ngram-mod or none. Default: all"))
      ->type_name("TYPE,...")
      ->check(not_a_flag_of(command))
      ->delimiter(',')
      ->allow_extra_args(false);
}

// --help leaves them out.
void add_idle_flags(CLI::App& command, SpeculationFlags& flags) {
  const auto hide = [&flags](CLI::Option* option) {
    const std::string name = "--" + option->get_lnames().front();
    with_variable(option)->group("")->take_last()->each(
        [&flags, name](const std::string&) { flags.ignored.insert(name); });
  };
  const auto add_option = [&](const std::string& names) {
    hide(command.add_option(names)->check(not_a_flag_of(command)));
  };
  for (const char* const names : kIdleOptions) add_option(names);
  for (const char* const drafter : {"", "simple-", "map-k-", "map-k4v-"})
    for (const char* const setting : {"size-n", "size-m", "min-hits"})
      add_option(fmt::format("--spec-ngram-{}{}", drafter, setting));
  for (const char* const names : kIdleSwitches) hide(command.add_flag(names));
}

}  // namespace

void add_speculation_flags(CLI::App& command, SpeculationFlags& flags) {
  add_type_flag(command, flags);
  with_variable(command.add_flag("--spec-default", flags.add_lookup, "Add lookup to --spec-type"));
  add(command, "--model-draft", flags.draft_path, "PATH",
      "A draft model, an MTP head, or a DFlash, DSpark or EAGLE-3 drafter");
  add(command, "--hf-repo-draft", flags.draft_repo, "REPO[:QUANT]", "The same, on the hub");
  add(command, "--spec-draft-n-max", flags.max_drafts, "N",
      "Most draft tokens in a step. Default: as many as pay")
      ->check(between(0, kMaxTokens));
  add(command, "--spec-draft-n-min", flags.min_drafts, "N",
      "Fewest, if any. Equal to the most, it fixes the length")
      ->check(between(0, kMaxTokens));
  add(command, "--spec-draft-p-min", flags.min_probability, "P",
      "Least chance of acceptance for a draft token. Default: 0")
      ->check(within(kProbabilities));
  add_idle_flags(command, flags);
}

}  // namespace tessera::cli
