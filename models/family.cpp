#include "models/family.h"

#include <fmt/ranges.h>

#include <map>
#include <ranges>

#include "weights/file.h"

namespace tessera {

std::unique_ptr<Family> read_family(const ModelFiles& files, WeightSet& weights) {
  // By GGUF's general.architecture, or config.json's model_type.
  static const std::map<std::string, decltype(&read_llama)> readers = {
      {"llama", read_llama}, {"mistral", read_llama},      {"qwen2", read_qwen2},
      {"qwen3", read_qwen3}, {"qwen3_moe", read_qwen3moe}, {"qwen3moe", read_qwen3moe},
  };
  const Settings settings(files);
  const auto reader = readers.find(settings.architecture());
  if (reader == readers.end())
    refuse(files.path(), "the architecture {} is not supported; tessera runs {}",
           quote(settings.architecture()), fmt::join(std::views::keys(readers), ", "));
  std::unique_ptr<Family> family = reader->second(settings, weights);
  weights.refuse_leftovers();
  return family;
}

}  // namespace tessera
