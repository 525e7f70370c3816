#include "weights/hub/choice.h"

#include <algorithm>
#include <cctype>
#include <string_view>
#include <tuple>

#include "weights/shards.h"

namespace tessera {
namespace {

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

bool has_word(const std::string& file, const std::string& word, std::string_view endings = "/-._") {
  const std::string name = "/" + lower_case(file) + "/";
  for (size_t at = name.find(word, 1); at != std::string::npos; at = name.find(word, at + 1))
    if (std::string_view("/-._").find(name[at - 1]) != std::string_view::npos &&
        endings.find(name[at + word.size()]) != std::string_view::npos)
      return true;
  return false;
}

// As a whole word: Q4_K is not in Q4_K_M, nor F16 in BF16.
bool names_quant(const std::string& file, const std::string& quant) {
  return has_word(file, lower_case(quant), "/-.");
}

// The kinds of draft model for speculative decoding. MTP is last, since it is the one that most
// often marks whole models too.
constexpr const char* kDraftKinds[] = {"draft", "dflash", "dspark", "eagle3", "mtp"};

bool has_prefix(const std::string& name, const std::string& kind) {
  return name.starts_with(kind + "-") || name.starts_with(kind + "_");
}

// In lower case. Empty unless it is a GGUF file, and the first of its shards.
std::string gguf_name(const std::string& file) {
  const std::string name = lower_case(std::filesystem::path(file).filename());
  return name.ends_with(".gguf") && gguf_shards(file).front() == file ? name : "";
}

bool is_projector(const std::string& name) { return name.find("mmproj") != std::string::npos; }

bool is_auxiliary(const std::string& name) {
  const auto is_prefix = [&](const std::string& kind) { return has_prefix(name, kind); };
  return is_projector(name) || name.starts_with("imatrix") || name.ends_with(".imatrix.gguf") ||
         std::ranges::any_of(kDraftKinds, is_prefix);
}

// A word such as "-MTP-" marks a draft beside its model, but in other repositories every model that
// has one built in.
void drop_unless_all(std::vector<std::string>& models, const std::string& word) {
  const auto is_marked = [&](const std::string& file) { return has_word(file, word); };
  if (!std::ranges::all_of(models, is_marked)) std::erase_if(models, is_marked);
}

// The shortest name has the fewest qualifiers: Q4_K_M rather than UD-Q4_K_M.
FileChoice best_match(std::vector<std::string> models, const std::string& quant) {
  std::erase_if(models, [&](const std::string& model) { return !names_quant(model, quant); });
  if (models.empty()) return {};
  return {gguf_shards(std::ranges::min(models, {}, &std::string::size))};
}

}  // namespace

std::vector<std::string> gguf_models(const std::vector<std::string>& files,
                                     const std::string& quant) {
  std::vector<std::string> models;
  for (const std::string& file : files)
    if (const std::string name = gguf_name(file); !name.empty() && !is_auxiliary(name))
      models.push_back(file);
  for (const char* kind : kDraftKinds)
    if (!has_word(quant, kind)) drop_unless_all(models, kind);
  std::ranges::sort(models);
  return models;
}

FileChoice choose_drafter(const std::vector<std::string>& files,
                          const std::vector<std::string>& prefixes, const std::string& quant,
                          const std::string& folder) {
  const auto rank = [&](const std::string& file) {
    const auto marks = [&](const std::string& prefix) {
      return has_prefix(gguf_name(file), prefix);
    };
    return std::ranges::find_if(prefixes, marks) - prefixes.begin();
  };
  const auto is_other = [&](const std::string& file) { return rank(file) == std::ssize(prefixes); };
  std::vector<std::string> drafters = files;
  std::erase_if(drafters, is_other);
  if (const std::string file = gguf_shards(quant).front(); !gguf_name(file).empty())
    return is_other(file) ? FileChoice{} : best_match(drafters, file);
  if (drafters.empty()) return {};
  const auto distance = [&](const std::string& file) {
    return std::tuple(rank(file), std::filesystem::path(file).parent_path() != folder,
                      quant.empty() || !names_quant(file, quant), !names_quant(file, "Q8_0"),
                      has_word(file, "bf16") || has_word(file, "f16") || has_word(file, "f32"),
                      file);
  };
  return {gguf_shards(std::ranges::min(drafters, {}, distance))};
}

FileChoice choose_projector(const std::vector<std::string>& files, const std::string& folder) {
  std::vector<std::string> projectors = files;
  std::erase_if(projectors, [](const std::string& file) {
    return !is_projector(gguf_name(file)) || gguf_name(file).starts_with('.');
  });
  if (projectors.empty()) return {};
  const auto distance = [&](const std::string& file) {
    const std::filesystem::path parent = std::filesystem::path(file).parent_path();
    const std::string name = gguf_name(file);
    return std::tuple(parent != folder, !parent.empty(), !has_word(name, "f16"),
                      !has_word(name, "bf16"), !has_word(name, "q8_0"), file);
  };
  return {gguf_shards(std::ranges::min(projectors, {}, distance))};
}

FileChoice choose_files(const std::vector<std::string>& files, const std::string& quant) {
  std::vector<std::string> models = gguf_models(files, quant);
  if (!quant.empty()) return best_match(models, gguf_shards(quant).front());
  if (FileChoice choice = best_match(models, "Q4_K_M"); !choice.gguf.empty()) return choice;
  for (const std::string& file : files)
    if (file == kSafetensorsFile || file == kSafetensorsIndex) return {.safetensors = true};
  if (FileChoice choice = best_match(models, "Q8_0"); !choice.gguf.empty()) return choice;
  drop_unless_all(models, "imatrix");  // NAME-imatrix.gguf is a model in some repositories only.
  return models.empty() ? FileChoice{} : FileChoice{gguf_shards(models.front())};
}

}  // namespace tessera
