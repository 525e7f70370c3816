#include "server/generation.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <utility>

namespace tessera {
namespace {

void check_length(const GenerationRequest& request, size_t tokens, size_t context) {
  const std::string& field = request.prompt_field;
  if (tokens == 0) throw ApiError(400, fmt::format("'{}' gives an empty prompt.", field), field);
  if (tokens + (request.work.max_tokens > 0 ? 1 : 0) > context)
    throw prompt_too_long(field, context, tokens);
}

Stream submit(Engine& engine, GenerationRequest request) {
  for (const std::vector<Token>& prompt : request.work.prompts)
    check_length(request, prompt.size(), engine.limits().context);
  try {
    return engine.submit(std::move(request.work));
  } catch (const EngineUnavailable& error) {
    throw ApiError(503, fmt::format("The model is unavailable: {}.", error.what()));
  } catch (const std::invalid_argument& error) {
    throw ApiError(400, error.what(), request.prompt_field);
  }
}

int64_t count_tokens(const std::vector<std::vector<Token>>& prompts) {
  int64_t tokens = 0;
  for (const std::vector<Token>& prompt : prompts) tokens += std::ssize(prompt);
  return tokens;
}

}  // namespace

// Agents look for OpenAI's words here before they shorten their history.
ApiError prompt_too_long(const std::string& field, size_t context, std::optional<size_t> tokens) {
  const std::string count = tokens ? std::to_string(*tokens) : fmt::format("more than {}", context);
  return {400,
          fmt::format("This model's maximum context length is {} tokens. However, your {} "
                      "resulted in {} tokens, which leaves no room for a reply. Please "
                      "reduce the length of the {}.",
                      context, field, count, field),
          field, "context_length_exceeded"};
}

void Delta::append(Delta later) {
  if (later.first) {
    *this = std::move(later);
    return;
  }
  text += later.text;
  tokens.insert(tokens.end(), later.tokens.begin(), later.tokens.end());
  ending = later.ending;
}

Generation::Generation(const ServedModel& model, GenerationRequest request)
    : tokenizer_(model.tokenizer),
      stop_strings_(request.stop_strings),
      choices_per_prompt_(request.work.choices),
      logprobs_(request.work.sampling.logprobs >= 0),
      usage_{.prompt_tokens = count_tokens(request.work.prompts)},
      choices_(request.work.prompts.size() * request.work.choices),
      stream_(submit(model.engine, std::move(request))) {}

std::vector<Delta> Generation::next(std::chrono::milliseconds timeout) {
  std::vector<Delta> deltas;
  for (const Update& update : stream_.wait(timeout))
    if (std::optional<Delta> delta = digest(update)) deltas.push_back(std::move(*delta));
  return deltas;
}

std::optional<Delta> Generation::digest(const Update& update) {
  Choice& choice = choices_[update.choice];
  const std::optional<Outcome>& outcome = update.outcome;
  if (outcome) choice.cached_tokens = outcome->cached_tokens;
  if (choice.ended) return std::nullopt;  // The engine ran on past a stop string.
  if (outcome && outcome->finish == Finish::kError)
    throw ApiError(500, fmt::format("Generation failed: {}.", outcome->error));
  if (outcome && outcome->finish == Finish::kCancelled)
    throw ApiError(503, "The server is shutting down.");

  Delta delta{
      .choice = update.choice, .first = !choice.stops, .prompt_scores = update.prompt_scores};
  if (!choice.stops) choice.stops.emplace(stop_strings_);
  StopMatcher& stops = *choice.stops;
  if (update.token) {
    usage_.completion_tokens += 1;
    if (logprobs_) delta.tokens.push_back(*update.token);
    const Token token = update.token->token;
    const bool ends_turn = outcome && outcome->finish == Finish::kStop;
    if (!ends_turn && !tokenizer_.is_control(token))
      delta.text = stops.push(choice.characters.push(tokenizer_.bytes(token)));
  }
  if (outcome) delta.text += stops.push(choice.characters.finish());

  if (stops.stopped()) {
    stream_.cancel(update.choice);
    delta.ending =
        outcome && outcome->finish == Finish::kStop ? Ending::kEndToken : Ending::kStopString;
  } else if (outcome) {
    delta.text += stops.finish();
    delta.ending = outcome->finish == Finish::kStop ? Ending::kEndToken : Ending::kLength;
  }
  if (delta.ending) {
    choice.ended = true;
    choice.stops.reset();
  }
  return delta;
}

Usage Generation::usage() const {
  Usage usage = usage_;
  // A token counts as cached if none of its prompt's choices had to compute it.
  for (size_t first = 0; first < choices_.size(); first += choices_per_prompt_) {
    const auto siblings = std::span(choices_).subspan(first, choices_per_prompt_);
    usage.cached_tokens +=
        std::ranges::min_element(siblings, {}, &Choice::cached_tokens)->cached_tokens;
  }
  return usage;
}

}  // namespace tessera
