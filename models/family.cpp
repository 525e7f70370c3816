#include "models/family.h"

#include <fmt/ranges.h>

#include <map>
#include <ranges>

#include "models/bert/family.h"
#include "models/drafters/kind.h"
#include "models/pooling/pooled_decoder.h"
#include "models/pooling/task.h"
#include "weights/file.h"

namespace tessera {

std::unique_ptr<Family> read_family(const Settings& settings, WeightSet& weights) {
  if (declared_kind(settings.files()))
    refuse(settings.path(), "this is only a drafter: give it with -md, and its model with -m");
  // By GGUF's general.architecture, or config.json's model_type.
  static const std::map<std::string, decltype(&read_llama)> readers = {
      {"bert", read_bert},
      {"camembert", read_bert},
      {"deepseek2", read_glm4moe_lite},
      {"deepseek4", read_deepseek4},
      {"deepseek_v4", read_deepseek4},
      {"gemma3", read_gemma3},
      {"gemma3_text", read_gemma3},
      {"gemma4", read_gemma4},
      {"gemma4_text", read_gemma4},
      {"gemma4_unified", read_gemma4},
      {"gemma4_unified_text", read_gemma4},
      {"glm4_moe", read_glm4moe},
      {"glm4moe", read_glm4moe},
      {"glm4_moe_lite", read_glm4moe_lite},
      {"gpt-oss", read_gpt_oss},
      {"gpt_oss", read_gpt_oss},
      {"granite", read_granite},
      {"idefics3", read_llama},
      {"lfm2", read_lfm2},
      {"lfm2_moe", read_lfm2},
      {"lfm2moe", read_lfm2},
      {"llama", read_llama},
      {"minimax-m2", read_minimax_m2},
      {"minimax_m2", read_minimax_m2},
      {"mistral", read_llama},
      {"mixtral", read_llama},
      {"mistral3", read_mistral3},
      {"ministral3", read_mistral3},
      {"nemotron_h", read_nemotron_h},
      {"nemotron_h_moe", read_nemotron_h},
      {"phi3", read_phi3},
      {"smolvlm", read_llama},
      {"qwen2", read_qwen2},
      {"qwen3", read_qwen3},
      {"qwen3_moe", read_qwen3moe},
      {"qwen3moe", read_qwen3moe},
      {"qwen3vl", read_qwen3},
      {"qwen3_vl", read_qwen3},
      {"qwen3vlmoe", read_qwen3moe},
      {"qwen3_vl_moe", read_qwen3moe},
      {"qwen3next", read_qwen3next},
      {"qwen3_next", read_qwen3next},
      {"qwen35", read_qwen35},
      {"qwen3_5", read_qwen35},
      {"qwen3_5_text", read_qwen35},
      {"qwen35moe", read_qwen35moe},
      {"qwen3_5_moe", read_qwen35moe},
      {"qwen3_5_moe_text", read_qwen35moe},
      {"qwen4exp", read_qwen4exp},
      {"qwen4_exp", read_qwen4exp},
      {"qwen4_exp_text", read_qwen4exp},
      {"roberta", read_bert},
      {"xlm-roberta", read_bert},
  };
  const auto reader = readers.find(settings.architecture());
  if (reader == readers.end())
    refuse(settings.path(), "the architecture {} is not supported; tessera runs {}",
           quote(settings.architecture()), fmt::join(std::views::keys(readers), ", "));
  std::unique_ptr<Family> family = reader->second(settings, weights);
  if (!family->shape().pooler.bidirectional)
    if (const Pooler pooler = read_pooler(settings, weights, false); pooler.task != Task::kGenerate)
      family = with_pooler(std::move(family), pooler, settings, weights);
  weights.refuse_leftovers();
  return family;
}

void check_heads(const Settings& settings, const HeadShape& shape, const Name& kv_heads,
                 const Name& key_size, const Name& value_size) {
  if (shape.heads % shape.kv_heads != 0)
    settings.reject(kv_heads, fmt::format("does not divide the {} query heads", shape.heads));
  if (shape.size == 0 || shape.size % 2 != 0 || shape.size == kLatentKeySize ||
      int64_t{shape.size} * shape.heads > 1 << 20)
    settings.reject(key_size, fmt::format("cannot be {} for {} heads", shape.size, shape.heads));
  if (settings.size(value_size, shape.size) != shape.size)
    settings.reject(value_size, "differs from the keys' length, which is not supported");
}

HeadShape read_heads(const Settings& settings, std::optional<int> size) {
  const Name kv_heads{"attention.head_count_kv", "num_key_value_heads"};
  const Name key_size{"attention.key_length", "head_dim"};
  const int hidden_size = settings.size({"embedding_length", "hidden_size"});
  HeadShape shape{.heads = settings.size({"attention.head_count", "num_attention_heads"})};
  shape.kv_heads = settings.size(kv_heads, shape.heads);
  shape.size = settings.size(key_size, size.value_or(hidden_size / shape.heads));
  check_heads(settings, shape, kv_heads, key_size, {"attention.value_length", ""});
  return shape;
}

int count_own_layers(const Settings& settings, const WeightSet& weights, int stored) {
  const int drafts = settings.count({"nextn_predict_layers", ""}, 0);
  const auto has = [&](int layer, const char* rest) {
    return weights.has_any({fmt::format("blk.{}.{}", layer, rest), ""});
  };
  int layers = stored - drafts;
  if (layers <= 0 || (!has(0, "") && has(layers, "nextn.")))
    refuse(settings.path(), "this is only an MTP head: give it with -md, and its model with -m");
  while (layers < stored && has(layers, "") && !has(layers, "nextn.")) ++layers;
  return layers;
}

std::string find_text_model(WeightSet& weights) {
  for (const char* part :
       {"visual.", "vision_tower.", "vision_model.", "multi_modal_projector.", "connector."})
    for (const char* root : {"", "model."}) weights.skip_all({"", std::string(root) + part});
  for (const char* part : {"v.", "mm."}) weights.skip_all({part, ""});  // In Ollama's files.
  for (const char* root : {"model.language_model.", "language_model.model.", "model.text_model."})
    if (weights.has_any({"", root})) return root;
  return weights.has({"", "embed_tokens.weight"}) ? "" : "model.";  // Saved without an LM head.
}

const MatrixWeight* read_output(const Settings& settings, WeightSet& weights,
                                const Name& embedding_name, const MatrixWeight& embedding,
                                bool tied_by_default) {
  const Name nested{"", "language_model.lm_head.weight"};
  const Name name = weights.has(nested) ? nested : Name{"output.weight", "lm_head.weight"};
  if (read_pooler(settings, weights, false).task != Task::kGenerate) {
    weights.skip(name);
    return &embedding;  // It computes no logits.
  }
  const bool tied = weights.has(name) ? weights.identical(name, embedding_name)
                                      : settings.flag({"", "tie_word_embeddings"}, tied_by_default);
  const HostMatrix& table = embedding.parts.front();
  if (!tied) return weights.token_matrix(table.cols, {name, table.rows});
  weights.skip(name);
  return weights.tied_to(embedding);
}

}  // namespace tessera
