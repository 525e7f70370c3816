// OpenAI's /v1/completions.
#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "server/api/chat/options.h"
#include "server/api/chat/reasoning_budget.h"
#include "server/api/chat/structured.h"
#include "server/api/common_fields.h"
#include "server/api/openai/openai.h"
#include "server/api/openai/prediction.h"
#include "server/limits.h"

namespace tessera {
namespace {

constexpr int kDefaultMaxTokens = 16;

struct Prompt {
  std::vector<Token> tokens;
  std::optional<std::string> text;  // If that is how it came.
};

// Code on either side of a gap is only text, whatever tokens it spells.
std::vector<Token> encode_code(const Field& field, const ServedModel& model) {
  if (field.json().is_array()) return field.tokens(model.vocab());
  return encode_prompt(field.text(), {.parse_special = false}, model);
}

using Suffix = std::optional<std::vector<Token>>;

Suffix read_suffix(const Field& body, const ServedModel& model) {
  const Field suffix = body["suffix"];
  if (!suffix || suffix.text().empty()) return std::nullopt;
  if (!model.infill) refuse_unsupported(suffix, "by a model without fill-in-the-middle tokens");
  if (body["echo"].flag(false)) refuse_unsupported(suffix, "together with 'echo'");
  return encode_code(suffix, model);
}

Prompt read_prompt(const Field& field, const Suffix& suffix, bool add_special,
                   const ServedModel& model) {
  const Tokenizer& tokenizer = model.tokenizer;
  if (suffix) {
    const std::vector<Token> prefix = encode_code(field, model);
    return {model.infill->prompt(prefix, *suffix), tokenizer.decode(prefix)};
  }
  if (field.json().is_array()) return {field.tokens(model.vocab())};
  Prompt prompt{encode_prompt(field.text(), {.add_special = add_special}, model), field.text()};
  // An empty text stands for the start of a new document.
  const std::optional<Token> separator = tokenizer.bos() ? tokenizer.bos() : tokenizer.eos();
  if (prompt.tokens.empty() && separator) prompt.tokens.push_back(*separator);
  return prompt;
}

std::vector<Prompt> read_prompts(const Field& body, const Suffix& suffix, int choices,
                                 const ServedModel& model) {
  const Field field = body["prompt"];
  const bool add_special = body["add_special_tokens"].flag(true);
  const Json& value = field.json();
  if (!value.is_string() && (!value.is_array() || value.empty()))
    field.refuse("must be a string, an array of token ids, or an array of either, and not empty");
  std::vector<Prompt> prompts;
  if (value.is_string() || !(value.front().is_string() || value.front().is_array())) {
    prompts.push_back(read_prompt(field, suffix, add_special, model));
    return prompts;
  }
  if (value.size() * choices > kMaxChoices)
    field.refuse(fmt::format("and 'n' may ask for at most {} choices in all", kMaxChoices));
  for (size_t i = 0, all_tokens = 0; i < value.size(); ++i) {
    const size_t tokens =
        prompts.emplace_back(read_prompt(field.at(i), suffix, add_special, model)).tokens.size();
    if (tokens > model.context()) throw prompt_too_long("prompt", model.context(), tokens);
    all_tokens += tokens;
    if (all_tokens > kMaxPromptTokens)
      field.refuse(fmt::format("may hold at most {} tokens in all", kMaxPromptTokens));
  }
  return prompts;
}

void check_echo_size(const Field& echo, const Request& work) {
  int64_t entries = 0;
  for (const std::vector<Token>& prompt : work.prompts) entries += std::ssize(prompt);
  entries *= int64_t{work.choices} * (1 + std::max(work.sampling.logprobs, 0));
  if (entries > kMaxEchoedEntries)
    echo.refuse(fmt::format("would return {} tokens and alternatives; the limit is {}", entries,
                            kMaxEchoedEntries));
}

int64_t count_characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](char byte) { return (byte & 0xC0) != 0x80; });
}

// A choice's "logprobs": four columns, with a row for each token.
class LogprobTable {
 public:
  LogprobTable(const Tokenizer& tokenizer, int alternatives)
      : tokenizer_(tokenizer), alternatives_(alternatives) {}

  // `score` is null for a prompt's first token.
  void add(Token token, const SampleResult* score, int64_t offset) {
    tokens_.emplace_back(name(token));
    logprobs_.push_back(score != nullptr ? Json(score->logprob) : Json());
    tops_.push_back(score != nullptr ? top(token, *score) : Json());
    offsets_.emplace_back(offset);
  }

  Json take() {
    Json table;
    table["tokens"] = std::move(tokens_);
    table["token_logprobs"] = std::move(logprobs_);
    table["text_offset"] = std::move(offsets_);
    table["top_logprobs"] = std::move(tops_);
    return table;
  }

 private:
  std::string name(Token token) const { return openai::token_name(tokenizer_.bytes(token)); }

  Json top(Token token, const SampleResult& score) const {
    Json top = Json::object();
    for (const TokenLogprob& other : std::span(score.top, alternatives_))
      top.emplace(name(other.token), other.logprob);
    top.emplace(name(token), score.logprob);
    return top;
  }

  const Tokenizer& tokenizer_;
  int alternatives_;
  Json::array_t tokens_, logprobs_, tops_, offsets_;
};

class CompletionWriter final : public openai::Writer {
 public:
  CompletionWriter(const Field& body, const ServedModel& model, const Request& work,
                   std::vector<Prompt> prompts)
      : Writer({"cmpl-", "text_completion", "text_completion"}, body, model),
        tokenizer_(model.tokenizer),
        prompts_(std::move(prompts)),
        choices_per_prompt_(work.choices),
        alternatives_(work.sampling.logprobs),
        echo_(body["echo"].flag(false)),
        offsets_(prompts_.size() * work.choices) {}

  std::string events(const Delta& delta) override {
    return chunk(whole_choice(delta), delta.totals);
  }

  std::string progress_event(const Delta& delta) override {
    return progress_chunk(
        {{"index", delta.choice}, {"text", ""}, {"finish_reason", nullptr}, {"logprobs", nullptr}},
        delta);
  }

 private:
  // A chunk's choice has the same shape.
  Json whole_choice(const Delta& delta) override {
    Json choice;
    choice["index"] = delta.choice;
    choice["text"] = echo_ && delta.first ? prompt_text(delta) + delta.text() : delta.text();
    choice["finish_reason"] = openai::finish_reason(delta);
    choice["logprobs"] = alternatives_ >= 0 ? logprobs(delta) : Json();
    return choice;
  }

  const Prompt& prompt_of(const Delta& delta) const {
    return prompts_[delta.choice / choices_per_prompt_];
  }

  std::string prompt_text(const Delta& delta) const {
    const Prompt& prompt = prompt_of(delta);
    return prompt.text ? *prompt.text : tokenizer_.decode(prompt.tokens);
  }

  Json logprobs(const Delta& delta) {
    LogprobTable table(tokenizer_, alternatives_);
    int64_t& offset = offsets_[delta.choice];
    if (delta.first) offset = count_characters(prompt_text(delta));
    if (delta.prompt_scores)
      add_prompt(prompt_of(delta).tokens, *delta.prompt_scores, offset, table);
    for (const SampleResult& score : delta.tokens) {
      table.add(score.token, &score, offset);
      if (!tokenizer_.is_control(score.token)) offset += characters(score.token);
    }
    return table.take();
  }

  // Offsets are counted back from the prompt's `end`: its text lacks any BOS or space that the
  // tokenizer put in front.
  void add_prompt(const std::vector<Token>& tokens, const std::vector<SampleResult>& scores,
                  int64_t end, LogprobTable& table) const {
    int64_t offset = end;
    for (const Token token : tokens) offset -= characters(token);
    for (size_t i = 0; i < tokens.size(); ++i) {
      table.add(tokens[i], i > 0 ? &scores[i - 1] : nullptr, std::max<int64_t>(offset, 0));
      offset += characters(tokens[i]);
    }
  }

  int64_t characters(Token token) const { return count_characters(tokenizer_.bytes(token)); }

  const Tokenizer& tokenizer_;
  std::vector<Prompt> prompts_;
  int choices_per_prompt_;
  int alternatives_;
  bool echo_;
  std::vector<int64_t> offsets_;  // By choice: the characters so far, the prompt's included.
};

}  // namespace

Job read_completion(const Field& body, const ServedModel& model) {
  Job job = read_common_fields(body, model);
  Request& work = job.request.work;
  if (body["best_of"].integer(1, kMaxChoicesPerPrompt, 1) > work.choices)
    refuse_unsupported(body["best_of"], "above 'n'");
  if (const Field budget = find_reasoning_budget(body))
    refuse_unsupported(budget, "here: use /v1/chat/completions");
  refuse_any_of(body,
                {"tools", "system", "instructions", "reasoning_effort", "chat_template_kwargs"});
  read_limits(body, model, job.request, kDefaultMaxTokens);
  work.sampling.logprobs = static_cast<int>(body["logprobs"].integer(0, kMaxTopLogprobs, -1));
  if (body["top_logprobs"].integer(0, kMaxTopLogprobs, 0) > std::max(work.sampling.logprobs, 0))
    refuse_unsupported(body["top_logprobs"], "here: give the number as 'logprobs'");

  job.request.prompt_field = "prompt";
  const Suffix suffix = read_suffix(body, model);
  if (suffix && !body["ignore_eos"].flag(false))
    std::ranges::copy(model.infill->stop_tokens(), std::back_inserter(work.stop_tokens));
  if (const auto answer = read_answer_format(body)) constrain(work, {}, answer, {}, model);
  std::vector<Prompt> prompts = read_prompts(body, suffix, work.choices, model);
  for (const Prompt& prompt : prompts) work.prompts.push_back(prompt.tokens);
  if (body["echo"].flag(false)) {
    check_echo_size(body["echo"], work);
    work.score_prompt = work.sampling.logprobs >= 0;
  }
  openai::read_prediction(body["prediction"], model, job.request);
  job.writer = std::make_unique<CompletionWriter>(body, model, work, std::move(prompts));
  return job;
}

}  // namespace tessera
