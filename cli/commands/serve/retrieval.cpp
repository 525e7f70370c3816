#include "cli/commands/serve/retrieval.h"

#include <nlohmann/json.hpp>

namespace tessera::cli {
namespace {

using nlohmann::json;

// The prompt that the model was trained on. Only GGUF files carry it.
constexpr const char* kQwen3Prompt =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    "the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n";

// Empty if there is none.
std::string text_at(const json& file, const json::json_pointer& place) {
  return file.contains(place) && file[place].is_string() ? file[place].get<std::string>() : "";
}

}  // namespace

Retrieval read_retrieval(const ModelFiles& files, const Pooler& pooler) {
  Retrieval retrieval{.task = pooler.task};
  if (pooler.task == Task::kGenerate) return retrieval;
  const json& config = files.metadata();
  const json extras = files.side_json("config_sentence_transformers.json");
  retrieval.lowercase = files.side_json("sentence_bert_config.json")["do_lower_case"] == true;
  retrieval.prefix = text_at(
      extras, "/prompts"_json_pointer / text_at(extras, "/default_prompt_name"_json_pointer));

  if (!pooler.bidirectional) {
    const std::string own = text_at(config, "/tokenizer.chat_template.rerank"_json_pointer);
    retrieval.rerank_prompt = own.empty() ? kQwen3Prompt : own;
    return retrieval;
  }
  // A cross-encoder's scores are those of sentence-transformers, or from GGUF of llama-server.
  retrieval.raw_scores = files.format() == FileFormat::kGguf;
  for (const std::string& activation :
       {text_at(config, "/sbert_ce_default_activation_function"_json_pointer),
        text_at(config, "/sentence_transformers/activation_fn"_json_pointer),
        text_at(extras, "/activation_fn"_json_pointer)})
    if (!activation.empty()) retrieval.raw_scores = activation.ends_with(".Identity");
  return retrieval;
}

}  // namespace tessera::cli
