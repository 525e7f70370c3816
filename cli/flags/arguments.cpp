#include "cli/flags/arguments.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <cstring>

#include "runtime/placement/plan.h"

namespace tessera::cli {
namespace {

struct Spelling {
  std::string_view brief, full;
};

constexpr Spelling kSingleDash[] = {
    {"-hf", "--hf-repo"},         {"-np", "--parallel"},
    {"-ub", "--ubatch-size"},     {"-dev", "--device"},
    {"-ctk", "--cache-type-k"},   {"-ctv", "--cache-type-v"},
    {"-fa", "--flash-attn"},      {"-ngl", "--n-gpu-layers"},
    {"-sm", "--split-mode"},      {"-ts", "--tensor-split"},
    {"-ncmoe", "--n-cpu-moe"},    {"-cmoe", "--cpu-moe"},
    {"-ot", "--override-tensor"}, {"-fit", "--fit"},
    {"-fitt", "--fit-target"},    {"-fitc", "--fit-ctx"},
    {"-to", "--timeout"},         {"-ctxcp", "--ctx-checkpoints"},
    {"-rea", "--reasoning"},      {"-hff", "--hf-file"},
    {"-hft", "--hf-token"},       {"-md", "--model-draft"},
    {"-hfd", "--hf-repo-draft"},  {"-hfrd", "--hf-repo-draft"},
    {"-mg", "--main-gpu"},        {"-tp", "--tensor-parallel-size"},
    {"-mm", "--mmproj"},
};

// llama.cpp's other names, which --help leaves out.
constexpr Spelling kSynonyms[] = {{"--temperature", "--temp"},
                                  {"--predict", "--n-predict"},
                                  {"--gpu-layers", "--n-gpu-layers"},
                                  {"--embeddings", "--embedding"},
                                  {"--rerank", "--reranking"},
                                  {"--no-mmproj-auto", "--no-mmproj"},
                                  {"--no-ui", "--no-webui"},
                                  {"--spec-draft-model", "--model-draft"},
                                  {"--spec-draft-hf", "--hf-repo-draft"},
                                  {"--draft", "--spec-draft-n-max"},
                                  {"--draft-n", "--spec-draft-n-max"},
                                  {"--draft-max", "--spec-draft-n-max"},
                                  {"--draft-min", "--spec-draft-n-min"},
                                  {"--draft-n-min", "--spec-draft-n-min"},
                                  {"--draft-p-min", "--spec-draft-p-min"}};

std::string name_of(const std::string& argument) { return argument.substr(0, argument.find('=')); }

// Left alone, an unknown "-tb" would be read as "-t b".
std::string long_form(const std::string& argument) {
  const std::string name = name_of(argument);
  if (const auto* synonym = std::ranges::find(kSynonyms, name, &Spelling::brief);
      synonym != std::end(kSynonyms))
    return std::string(synonym->full) + argument.substr(name.size());
  const auto is_letter = [](unsigned char c) { return std::isalpha(c) != 0; };
  if (name.size() < 3 || name[0] != '-' || !std::all_of(name.begin() + 1, name.end(), is_letter))
    return argument;
  const auto* const spelling = std::ranges::find(kSingleDash, name, &Spelling::brief);
  if (spelling == std::end(kSingleDash)) throw FlagError("there is no option " + name);
  return std::string(spelling->full) + argument.substr(name.size());
}

}  // namespace

bool announces_key(const std::string& argument) {
  return argument.starts_with("--") && strcasestr(name_of(argument).c_str(), "key") != nullptr;
}

std::string_view full_spelling(std::string_view name) {
  for (const Spelling& spelling : kSingleDash)
    if (spelling.brief == name) return spelling.full;
  for (const Spelling& spelling : kSynonyms)
    if (spelling.brief == name) return spelling.full;
  return name;
}

std::vector<std::string> respell(const std::vector<std::string>& arguments) {
  std::vector<std::string> respelled;
  respelled.reserve(arguments.size());
  for (const std::string& argument : arguments) respelled.push_back(long_form(argument));
  std::ranges::reverse(respelled);
  return respelled;
}

std::string_view brief_spelling(std::string_view long_form) {
  const auto* const spelling = std::ranges::find(kSingleDash, long_form, &Spelling::full);
  return spelling == std::end(kSingleDash) ? "" : spelling->brief;
}

void trim_variables() {
  constexpr std::string_view kBlank = " \t\r\n";
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) names.push_back(name_of(*entry));
  for (const std::string& name : names) {
    const char* const given = std::getenv(name.c_str());
    if (given == nullptr || !(name.starts_with("TESSERA_") || name.starts_with("LLAMA_ARG_")))
      continue;
    std::string value = given;
    value.erase(value.find_last_not_of(kBlank) + 1).erase(0, value.find_first_not_of(kBlank));
    setenv(name.c_str(), value.c_str(), 1);
  }
}

std::string describe_extras(const std::vector<std::string>& arguments,
                            const std::vector<std::string>& extras) {
  std::vector<std::string> shown = extras;
  if (std::ranges::any_of(arguments, announces_key))
    for (std::string& extra : shown)
      extra = extra.starts_with("--") ? name_of(extra) : "[hidden, as it may be a key]";
  return fmt::format("not expected: {}", fmt::join(shown, " "));
}

}  // namespace tessera::cli
