#include "models/family.h"

#include <fmt/ranges.h>

#include <map>
#include <ranges>

#include "models/drafters/kind.h"
#include "weights/file.h"

namespace tessera {

std::unique_ptr<Family> read_family(const Settings& settings, WeightSet& weights) {
  if (declared_kind(settings.files()))
    refuse(settings.path(), "this is only a drafter: give it with -md, and its model with -m");
  // By GGUF's general.architecture, or config.json's model_type.
  static const std::map<std::string, decltype(&read_llama)> readers = {
      {"deepseek4", read_deepseek4},
      {"deepseek_v4", read_deepseek4},
      {"gemma4", read_gemma4},
      {"gemma4_text", read_gemma4},
      {"gemma4_unified", read_gemma4},
      {"gemma4_unified_text", read_gemma4},
      {"llama", read_llama},
      {"mistral", read_llama},
      {"qwen2", read_qwen2},
      {"qwen3", read_qwen3},
      {"qwen3_moe", read_qwen3moe},
      {"qwen3moe", read_qwen3moe},
      {"qwen35", read_qwen35},
      {"qwen3_5", read_qwen35},
      {"qwen3_5_text", read_qwen35},
      {"qwen35moe", read_qwen35moe},
      {"qwen3_5_moe", read_qwen35moe},
      {"qwen3_5_moe_text", read_qwen35moe},
      {"qwen4exp", read_qwen4exp},
      {"qwen4_exp", read_qwen4exp},
      {"qwen4_exp_text", read_qwen4exp},
  };
  const auto reader = readers.find(settings.architecture());
  if (reader == readers.end())
    refuse(settings.path(), "the architecture {} is not supported; tessera runs {}",
           quote(settings.architecture()), fmt::join(std::views::keys(readers), ", "));
  std::unique_ptr<Family> family = reader->second(settings, weights);
  weights.refuse_leftovers();
  return family;
}

void check_heads(const Settings& settings, const HeadShape& shape, const Name& kv_heads,
                 const Name& key_size, const Name& value_size) {
  if (shape.heads % shape.kv_heads != 0)
    settings.reject(kv_heads, fmt::format("does not divide the {} query heads", shape.heads));
  if (shape.size == 0 || shape.size % 2 != 0 || int64_t{shape.size} * shape.heads > 1 << 20)
    settings.reject(key_size, fmt::format("cannot be {} for {} heads", shape.size, shape.heads));
  if (settings.size(value_size, shape.size) != shape.size)
    settings.reject(value_size, "differs from the keys' length, which is not supported");
}

const MatrixWeight* read_output(const Settings& settings, WeightSet& weights,
                                const Name& embedding_name, const MatrixWeight& embedding,
                                bool tied_by_default) {
  const Name name{"output.weight", "lm_head.weight"};
  const bool tied = weights.has(name) ? weights.identical(name, embedding_name)
                                      : settings.flag({"", "tie_word_embeddings"}, tied_by_default);
  const HostMatrix& table = embedding.parts.front();
  if (!tied) return weights.token_matrix(table.cols, {name, table.rows});
  weights.skip(name);
  return weights.tied_to(embedding);
}

}  // namespace tessera
