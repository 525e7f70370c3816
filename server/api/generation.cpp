#include "server/api/generation.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <utility>

#include "server/api/token_filter.h"

namespace tessera {
namespace {

void check_length(const GenerationRequest& request, size_t tokens, size_t context) {
  const std::string& field = request.prompt_field;
  if (tokens == 0) throw ApiError(400, fmt::format("'{}' gives an empty prompt.", field), field);
  if (tokens + (request.work.max_tokens > 0 ? 1 : 0) > context)
    throw prompt_too_long(field, context, tokens);
}

Stream submit(const ServedModel& model, GenerationRequest request) {
  Engine& engine = model.engine;
  for (const std::vector<Token>& prompt : request.work.prompts)
    check_length(request, prompt.size(), model.context());
  request.work.max_length = static_cast<int>(model.context());
  if (request.min_tokens > 0) require_min_tokens(request.work, request.min_tokens);
  try {
    return engine.submit(std::move(request.work));
  } catch (const EngineUnavailable&) {
    const std::string failure = engine.failure();
    throw failure.empty() ? shutting_down() : engine_failed(failure);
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

std::string Delta::text(ReplyPart::Kind kind) const {
  std::string text;
  for (const ReplyPart& part : parts)
    if (part.kind == kind) text += part.text;
  return text;
}

std::string_view Delta::finish_reason() const {
  if (cut_off()) return "length";
  return calls > 0 ? "tool_calls" : "stop";
}

void Delta::append(Delta later) {
  if (later.first) {
    *this = std::move(later);
    return;
  }
  for (ReplyPart& part : later.parts) append_part(parts, std::move(part));
  tokens.insert(tokens.end(), later.tokens.begin(), later.tokens.end());
  token_ids.insert(token_ids.end(), later.token_ids.begin(), later.token_ids.end());
  reasoning = later.reasoning;
  calls = later.calls;
  within_call = later.within_call;
  ending = later.ending;
  stop_string = std::move(later.stop_string);
}

Generation::Generation(const ServedModel& model, GenerationRequest request, Stopwatch stopwatch)
    : tokenizer_(model.tokenizer),
      stop_strings_(request.stop_strings),
      min_tokens_(request.min_tokens),
      line_limits_(request.line_limits),
      keep_stop_string_(request.keep_stop_string),
      keep_control_tokens_(request.keep_control_tokens),
      format_(request.format),
      reasoning_in_text_(request.reasoning_in_text),
      choices_per_prompt_(request.work.choices),
      logprobs_(request.work.sampling.logprobs >= 0),
      usage_{.prompt_tokens = count_tokens(request.work.prompts),
             .has_prediction = request.has_prediction},
      choices_(request.work.prompts.size() * request.work.choices),
      stopwatch_(std::move(stopwatch)),
      stream_(submit(model, std::move(request))) {}

std::vector<Delta> Generation::next(std::chrono::milliseconds timeout) {
  std::vector<Delta> deltas;
  for (const Update& update : stream_.wait(timeout))
    if (std::optional<Delta> delta = digest(update)) deltas.push_back(std::move(*delta));
  return deltas;
}

std::optional<Delta> Generation::digest(const Update& update) {
  Choice& choice = choices_[update.choice];
  if (choice.ended) return std::nullopt;  // The engine ran on past a stop string or a call.
  if (update.progress) return Delta{.choice = update.choice, .progress = update.progress};
  if (update.outcome) check_outcome(*update.outcome);
  if (update.beginning) choice.cached_tokens = update.beginning->cached_tokens;
  stopwatch_.note(update, update.choice / choices_per_prompt_);

  Delta delta{
      .choice = update.choice, .first = !choice.reader, .prompt_scores = update.prompt_scores};
  delta.pooled = update.pooled;
  if (!choice.reader)
    choice.reader = std::make_unique<Reader>(Reader{.stops = StopMatcher(stop_strings_),
                                                    .parser = ReplyParser(format_),
                                                    .line_limits = line_limits_});
  const bool was_reasoning = choice.reader->parser.reasoning();
  read(update, *choice.reader, delta);
  if (update.token) {
    usage_.completion_tokens += 1;
    usage_.reasoning_tokens += was_reasoning || delta.reasoning ? 1 : 0;
    delta.token_ids.push_back(update.token->token);
    if (logprobs_) delta.tokens.push_back(*update.token);
  }
  if (reasoning_in_text_) move_reasoning_into_text(choice.reader->tag_open, delta);
  if (delta.ending) end_choice(update, delta);
  return delta;
}

void Generation::note_failure(std::string cause) {
  result_ = "error";
  failure_ = std::move(cause);
  stopwatch_.note_failure();
}

void Generation::check_outcome(const Outcome& outcome) {
  if (outcome.finish == Finish::kError) {
    note_failure(outcome.error.substr(0, outcome.error.find(':')));
    throw ApiError(500, fmt::format("Generation failed: {}.", outcome.error));
  }
  if (outcome.finish == Finish::kCancelled) {
    result_ = "shutdown";
    throw shutting_down();
  }
}

void Generation::end_choice(const Update& update, Delta& delta) {
  usage_.drafted_tokens += update.drafted_tokens;
  usage_.accepted_tokens += update.accepted_tokens;
  if (!update.outcome) stream_.cancel(update.choice);
  choices_[update.choice].ended = true;
  choices_[update.choice].reader.reset();
  if (++ended_choices_ < choices_.size()) return;
  delta.totals = usage();
  result_ = delta.finish_reason();
}

// As in vLLM, a stop token is kept or dropped like a stop string.
std::string_view Generation::visible_bytes(const Update& update) const {
  const bool stops = update.outcome && update.outcome->finish == Finish::kStop;
  if (!update.token || (stops && !keep_stop_string_)) return {};
  const Token token = update.token->token;
  const std::string_view bytes = tokenizer_.bytes(token);
  const bool hidden = tokenizer_.is_control(token) && !format_.syntax.uses(bytes);
  return hidden && !keep_control_tokens_ ? "" : bytes;
}

void Generation::read(const Update& update, Reader& reader, Delta& delta) const {
  auto& [characters, stops, parser, line_limits, tokens, tag_open] = reader;
  const std::string piece = characters.push(visible_bytes(update));
  parser.note_token(piece);

  std::string text = ++tokens > min_tokens_ ? stops.push(piece) : piece;
  if (update.outcome) {
    text += stops.push(characters.finish());
    text += stops.finish();
  }
  if (keep_stop_string_) text += stops.found();
  const bool past_last_line = line_limits.cut(text, update.time);
  delta.parts = parser.push(text);

  if (update.outcome && update.outcome->finish == Finish::kStop)
    delta.ending = Ending::kEndToken;
  else if (parser.ended())
    delta.ending = Ending::kCall;
  else if (stops.stopped())
    delta.ending = Ending::kStopString;
  else if (update.outcome || past_last_line)
    delta.ending = Ending::kLength;

  if (delta.ending)
    for (ReplyPart& part : parser.finish(delta.ending == Ending::kLength))
      append_part(delta.parts, std::move(part));
  delta.reasoning = parser.reasoning();
  delta.calls = parser.calls();
  delta.within_call = parser.within_call();
  delta.stop_string = stops.found();
}

// The parser still finds the reasoning, so that a call or a format inside it counts for nothing.
void Generation::move_reasoning_into_text(bool& tag_open, Delta& delta) const {
  std::vector<ReplyPart> parts;
  const auto set_open = [&](bool open) {
    const ReplySyntax& syntax = format_.syntax;
    if (std::exchange(tag_open, open) != open)
      append_part(parts,
                  {.text = std::string(open ? syntax.reasoning_open : syntax.reasoning_close)});
  };
  for (ReplyPart& part : delta.parts) {
    set_open(part.kind == ReplyPart::Kind::kReasoning);
    if (tag_open) part.kind = ReplyPart::Kind::kText;
    append_part(parts, std::move(part));
  }
  if (!delta.reasoning && delta.ending != Ending::kLength) set_open(false);
  delta.parts = std::move(parts);
  delta.reasoning = false;
}

Usage Generation::usage() const {
  Usage usage = usage_;
  usage.timings = stopwatch_.timings();
  // A token counts as cached if none of its prompt's choices had to compute it.
  for (size_t first = 0; first < choices_.size(); first += choices_per_prompt_) {
    const auto siblings = std::span(choices_).subspan(first, choices_per_prompt_);
    usage.cached_tokens +=
        std::ranges::min_element(siblings, {}, &Choice::cached_tokens)->cached_tokens;
  }
  return usage;
}

}  // namespace tessera
