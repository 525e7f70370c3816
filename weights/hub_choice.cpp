#include "weights/hub_choice.h"

#include <algorithm>
#include <cctype>
#include <string_view>

#include "weights/shards.h"

namespace tessera {
namespace {

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

// As a whole word: Q4_K is not in Q4_K_M, nor F16 in BF16.
bool names_quant(const std::string& file, const std::string& quant) {
  const std::string name = "/" + lower_case(file) + "/";
  const std::string word = lower_case(quant);
  for (size_t at = name.find(word, 1); at != std::string::npos; at = name.find(word, at + 1))
    if (std::string_view("/-._").find(name[at - 1]) != std::string_view::npos &&
        std::string_view("/-.").find(name[at + word.size()]) != std::string_view::npos)
      return true;
  return false;
}

// "-MTP-" marks a draft head beside its model, but in other repositories every model that has one.
void drop_draft_heads(std::vector<std::string>& models) {
  const auto is_draft = [](const std::string& file) { return names_quant(file, "mtp"); };
  if (!std::ranges::all_of(models, is_draft)) std::erase_if(models, is_draft);
}

}  // namespace

std::vector<std::string> gguf_models(const std::vector<std::string>& files) {
  std::vector<std::string> models;
  for (const std::string& file : files) {
    const std::string name = lower_case(std::filesystem::path(file).filename());
    const bool auxiliary = name.find("mmproj") != std::string::npos ||
                           name.starts_with("imatrix") || name.ends_with(".imatrix.gguf") ||
                           name.starts_with("mtp-");
    if (name.ends_with(".gguf") && !auxiliary && gguf_shards(file).front() == file)
      models.push_back(file);
  }
  std::ranges::sort(models);
  return models;
}

FileChoice choose_files(const std::vector<std::string>& files, const std::string& quant) {
  std::vector<std::string> models = gguf_models(files);
  if (!names_quant(quant, "mtp")) drop_draft_heads(models);
  std::vector<std::string> matches = models;
  std::erase_if(matches, [&](const std::string& model) {
    return !names_quant(model, quant.empty() ? kDefaultQuant : quant);
  });
  // The shortest name has the fewest qualifiers: Q4_K_M rather than UD-Q4_K_M.
  if (!matches.empty()) return {gguf_shards(std::ranges::min(matches, {}, &std::string::size))};
  if (!quant.empty()) return {};
  for (const std::string& file : files)
    if (file == kSafetensorsFile || file == kSafetensorsIndex) return {.safetensors = true};
  return models.size() == 1 ? FileChoice{gguf_shards(models.front())} : FileChoice{};
}

}  // namespace tessera
