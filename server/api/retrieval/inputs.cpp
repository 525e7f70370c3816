#include "server/api/retrieval/inputs.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/common_fields.h"
#include "server/api/retrieval/retrieval.h"
#include "server/api/unsupported_fields.h"
#include "server/limits.h"
#include "text/unicode.h"

namespace tessera::retrieval {
namespace {

std::string lowercase(std::string_view text) {
  std::string lower;
  for (; !text.empty(); text.remove_prefix(first_character(text).size))
    lower += to_lower(first_character(text).code);
  return lower;
}

}  // namespace

void require_task(const ServedModel& model, Task task) {
  const Task own = model.retrieval.task;
  if (own == task) return;
  // By Task.
  constexpr std::array kDoes = {"generate text", "compute embeddings", "rerank"};
  constexpr std::array kRoutes = {"/v1/chat/completions", "/v1/embeddings", "/v1/rerank"};
  constexpr std::array kRemedies = {"a model that generates",
                                    "an embedding model, or this one with --embedding",
                                    "a reranker; Qwen3-Reranker's safetensors need --reranking"};
  const auto of = [](const auto& words, Task which) {
    return words.at(static_cast<size_t>(which));
  };
  throw ApiError(
      400,
      fmt::format("The model {} does not {}: it serves {}. For this route, load {}.",
                  describe(model.name), of(kDoes, task), of(kRoutes, own), of(kRemedies, task)),
      "model", "model_not_supported");
}

Inputs::Inputs(const Field& body, const ServedModel& model) : model_(model) {
  if (const Field cut = body["truncate_prompt_tokens"]) refuse_unsupported(cut);
  read_cache_fields(body, job_.request.work);
  job_.request.work.max_tokens = 0;
  job_.request.prompt_field = "input";
}

size_t Inputs::count(const Field& list) {
  if (list.size() == 0 || list.size() > kMaxInputs)
    list.refuse(fmt::format("must hold from 1 to {} inputs, not {}", kMaxInputs, list.size()));
  return list.size();
}

std::vector<Token> Inputs::encode(const Field& field, const std::string& text,
                                  EncodeOptions options) const {
  options.give_up_above = worth_counting(model_.context());
  try {
    return model_.tokenizer.encode(model_.retrieval.lowercase ? lowercase(text) : text, options);
  } catch (const TextTooLong&) {
    refuse_length(field, fmt::format("more than {}", options.give_up_above));
  }
}

void Inputs::add(const Field& field, std::vector<Token> tokens) {
  if (tokens.empty()) field.refuse("must not be empty");
  if (tokens.size() > model_.context()) refuse_length(field, std::to_string(tokens.size()));
  tokens_ += tokens.size();
  if (tokens_ > kMaxPromptTokens)
    field.refuse(fmt::format("takes the request past {} tokens in all", kMaxPromptTokens));
  job_.request.work.prompts.push_back(std::move(tokens));
}

Job Inputs::finish(std::unique_ptr<ReplyWriter> writer) {
  job_.writer = std::move(writer);
  return std::move(job_);
}

void Inputs::refuse_length(const Field& field, const std::string& tokens) const {
  field.refuse(fmt::format("comes to {} tokens{}, but this model's maximum context length is {} "
                           "tokens. Split or shorten it",
                           tokens, model_.retrieval.task == Task::kRank ? " as it is ranked" : "",
                           model_.context()),
               "context_length_exceeded");
}

Json describe_usage(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens}, {"total_tokens", usage.prompt_tokens}};
}

void require_finite(const Delta& result) {
  if (!std::ranges::all_of(result.pooled, [](float value) { return std::isfinite(value); }))
    throw ApiError(500,
                   fmt::format("The model's result for input {} is not finite.", result.choice));
}

}  // namespace tessera::retrieval
