#include "cli/driver.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace tessera::cli {
namespace {

size_t pages_for(size_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

}  // namespace

int Driver::pool_tokens(int sequences, int length) {
  const size_t tokens = sequences * pages_for(length) * kPageTokens;
  return static_cast<int>(std::min<size_t>(tokens, std::numeric_limits<int>::max()));
}

Driver::Driver(Runner& runner, int sequences, int length, int step_tokens)
    : runner_(runner),
      sequences_(sequences),
      step_tokens_(std::min(step_tokens, runner.limits().step_tokens)),
      pages_(sequences * pages_for(length)),
      windows_(runner.limits().retention.window, runner.limits().retention.window_pages,
               kPageTokens),
      tracks_(sequences) {
  if (length > runner.limits().context)
    throw std::runtime_error(fmt::format("{} tokens do not fit the model's context of {}", length,
                                         runner.limits().context));
  std::iota(pages_.begin(), pages_.end(), 0);
  for (int slot = 0; slot < sequences; ++slot) runner.start(slot, {{.temperature = 0}}, {});
}

void Driver::send_logits_to(LogitsSink sink) { logits_sink_ = std::move(sink); }

void Driver::prefill(int sequence, int position, std::span<const Token> tokens, bool sample) {
  feed(sequence, position, tokens, sample, {});
}

void Driver::feed(int sequence, int position, std::span<const Token> tokens, bool sample,
                  std::span<const StateSave> saves) {
  while (!tokens.empty()) {
    const size_t count = std::min(tokens.size(), step_tokens_);
    StepSpan span = span_at(sequence, position, tokens.first(count));
    span.sample = sample && count == tokens.size();
    if (count == tokens.size()) span.saves = saves;
    launch({&span, 1});
    position += static_cast<int>(count);
    tokens = tokens.subspan(count);
  }
}

void Driver::prefill_and_save(int sequence, std::span<const Token> tokens) {
  const auto length = static_cast<int>(tokens.size());
  const StateSave save{length, sequence};
  feed(sequence, 0, tokens, false, {&save, has_state() ? 1U : 0U});
  Track& track = tracks_[sequence];
  windows_.release(track.saved);
  track.saved = windows_.share(track.live, length);
  track.saved_position = length;
}

void Driver::rewind() {
  timeline_.clear();
  for (int sequence = 0; sequence < sequences_; ++sequence) {
    Track& track = tracks_[sequence];
    windows_.release(track.live);
    track.live = windows_.share(track.saved, track.saved_position);
    if (has_state() && track.saved_position > 0) runner_.restore(sequence, sequence);
  }
}

void Driver::score(int sequence, int position, std::span<const Token> tokens) {
  runner_.start(sequence, {{.temperature = 0, .logprobs = 0}}, {});
  while (tokens.size() > 1) {
    const size_t count = std::min(tokens.size() - 1, step_tokens_);
    StepSpan span = span_at(sequence, position, tokens.first(count));
    span.score = tokens.subspan(1, count);
    span.keep_logits = logits_sink_ != nullptr;
    launch({&span, 1});
    position += static_cast<int>(count);
    tokens = tokens.subspan(count);
  }
}

void Driver::decode(int position, Token first, int steps) {
  const int groups = runner_.limits().concurrent_steps;
  const int group_size = (sequences_ + groups - 1) / groups;
  std::vector<StepSpan> spans;
  for (int step = 0; step < steps; ++step) {
    for (int sequence = 0; sequence < sequences_; ++sequence) {
      spans.push_back(span_at(sequence, position + step, {&first, step == 0 ? 1U : 0U}));
      spans.back().sample = true;
      if (std::ssize(spans) < group_size && sequence + 1 < sequences_) continue;
      launch(spans);
      spans.clear();
    }
  }
}

std::vector<SampleResult> Driver::finish() {
  while (in_flight_ > 0) collect();
  if (!std::ranges::all_of(results_, &SampleResult::finite))
    throw std::runtime_error("the model gave logits that are not finite");
  return std::exchange(results_, {});
}

Timeline Driver::timeline() const {
  Timeline shifted = timeline_;
  for (std::vector<StageTime>& step : shifted) {
    const double start = timeline_.front().front().began;
    for (StageTime& stage : step) stage = {stage.began - start, stage.ended - start};
  }
  return shifted;
}

StepSpan Driver::span_at(int sequence, int position, std::span<const Token> tokens) {
  const size_t first_page = sequence * (pages_.size() / sequences_);
  const size_t end = position + std::max<size_t>(tokens.size(), 1);
  Window& window = tracks_[sequence].live;
  if (position == 0) windows_.release(window);
  windows_.extend(window, static_cast<int>(end));
  return {.slot = sequence,
          .position = position,
          .tokens = tokens,
          .pages = std::span(pages_).subspan(first_page, pages_for(end)),
          .window_pages = window.pages};
}

void Driver::launch(std::span<const StepSpan> spans) {
  if (in_flight_ == runner_.limits().depth) collect();
  runner_.launch(spans);
  ++in_flight_;
  for (const StepSpan& span : spans) {
    const auto length = std::max(static_cast<int>(span.tokens.size()), 1);
    windows_.slide(tracks_[span.slot].live, span.position + length);
  }
}

void Driver::collect() {
  const StepResult step = runner_.collect();
  results_.insert(results_.end(), step.samples.begin(), step.samples.end());
  if (!step.stages.empty()) timeline_.push_back(step.stages);
  --in_flight_;
  const size_t vocab = runner_.limits().vocab;
  for (size_t first = 0; first < step.logits.size(); first += vocab)
    logits_sink_(std::span(step.logits).subspan(first, vocab));
}

}  // namespace tessera::cli
