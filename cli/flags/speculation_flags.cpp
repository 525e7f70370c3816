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
}

}  // namespace tessera::cli
