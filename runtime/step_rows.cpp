#include "runtime/step_rows.h"

#include <algorithm>
#include <stdexcept>

namespace tessera {
namespace {

int length_of(const StepSpan& span) { return std::max(1, static_cast<int>(span.tokens.size())); }

void expect(bool condition, const char* otherwise) {
  if (!condition) throw std::logic_error(otherwise);
}

bool all_below(std::span<const int32_t> ids, int end) {
  return std::ranges::all_of(ids, [end](int32_t id) { return id >= 0 && id < end; });
}

void check_cache(const StepSpan& span, const RunnerLimits& limits) {
  const Retention& kept = limits.retention;
  const int end = span.position + length_of(span);
  expect(std::ssize(span.pages) * kPageTokens >= end && all_below(span.pages, limits.pages),
         "a span lacks valid pages");
  const int first_page = first_key(span.position, kept.window) / kPageTokens;
  expect(kept.window == 0 || (std::ssize(span.window_pages) * kPageTokens >= end &&
                              all_below(span.window_pages.subspan(first_page), kept.window_pages)),
         "a span lacks valid window pages");
  int after = span.position;
  for (const auto [position, state_slot] : span.checkpoints) {
    const bool inside = position < end && position % kCheckpointTokens == 0;
    expect(position > after && (inside || position == end) && state_slot >= 0 &&
               state_slot < kept.checkpoint_slots,
           "a span has an invalid checkpoint");
    after = position;
  }
}

// Kernels trust their indices, so a caller's mistake must stop here.
void check(std::span<const StepSpan> spans, const RunnerLimits& limits) {
  expect(!spans.empty() && std::ssize(spans) <= limits.slots, "a step has no spans or too many");
  int rows = 0;
  for (const StepSpan& span : spans) {
    const int end = span.position + length_of(span);
    rows += length_of(span);
    expect(span.slot >= 0 && span.slot < limits.slots, "a span has no valid slot");
    expect(span.position >= 0 && end <= limits.context, "a span lies outside the context");
    expect(span.drafts == 0 && span.unverified == 0, "a span has more drafts than the limit");
    check_cache(span, limits);
    expect(all_below(span.tokens, limits.vocab) && all_below(span.score, limits.vocab),
           "a token is outside the vocabulary");
    expect(std::ssize(span.score) + (span.sample ? 1 : 0) <= length_of(span),
           "a span has more results than tokens");
  }
  expect(rows <= limits.step_tokens, "a step has too many tokens");
}

}  // namespace

void StepRows::assign(std::span<const StepSpan> step, const RunnerLimits& limits) {
  check(step, limits);
  spans.clear();
  tokens.clear();
  needed.clear();
  needed_tokens.clear();
  choices.clear();
  end_checkpoints.clear();
  scores = false;
  only_decodes = true;
  keep_logits = std::ranges::any_of(step, &StepSpan::keep_logits);
  lists_.resize(limits.slots);
  for (const StepSpan& span : step) add(span, live_state_slot(limits, span.slot));
  for (const int row : needed) needed_tokens.push_back(tokens[row]);
}

void StepRows::add(const StepSpan& span, int state_slot) {
  const auto first = static_cast<int>(tokens.size());
  const int length = length_of(span);
  const int end = span.position + length;
  Lists& own = lists_[spans.size()];
  own.pages.assign(span.pages.begin(), span.pages.end());
  own.window_pages.assign(span.window_pages.begin(), span.window_pages.end());
  own.checkpoints.assign(span.checkpoints.begin(), span.checkpoints.end());
  if (!own.checkpoints.empty() && own.checkpoints.back().position == end) {
    end_checkpoints.push_back({own.checkpoints.back().state_slot, state_slot});
    own.checkpoints.pop_back();
  }
  spans.push_back(
      {span.position, length, own.pages, own.window_pages, state_slot, own.checkpoints});

  if (span.tokens.empty()) tokens.push_back(~span.slot);
  tokens.insert(tokens.end(), span.tokens.begin(), span.tokens.end());
  for (int i = 0; i < std::ssize(span.score); ++i) {
    needed.push_back(first + i);
    choices.push_back({.kind = Choice::Kind::kScore, .slot = span.slot, .known = span.score[i]});
  }
  if (span.sample) {
    needed.push_back(first + length - 1);
    choices.push_back({span.defer ? Choice::Kind::kDefer : Choice::Kind::kSample, span.slot, end});
  }
  if (length > 1 || !span.sample) only_decodes = false;
  if (!span.score.empty()) scores = true;
}

}  // namespace tessera
