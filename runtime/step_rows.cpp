#include "runtime/step_rows.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "models/step/pooling.h"
#include "runtime/decode_buckets.h"
#include "runtime/pending_tokens.h"

namespace tessera {
namespace {

int length_of(const StepSpan& span) {
  return std::max(1, static_cast<int>(span.tokens.size())) + span.drafts;
}

int max_length(const StepSpan& span) { return span.position + span.unverified + length_of(span); }
bool is_speculative(const StepSpan& span) { return span.drafts > 0 || span.unverified > 0; }
bool decodes(const StepSpan& span) { return span.phase == Phase::kDecode; }
int pass_of(const StepSpan& span) { return decodes(span) ? 0 : span.scoring ? 2 : 1; }

// The entries of a block table from `first` on that the span can reach.
std::span<const int32_t> reached(std::span<const int32_t> table, int first, const StepSpan& span) {
  const int end = pages_for(max_length(span));
  return first < end ? table.first(end).subspan(first) : table.first(0);
}

// Those that have a draft number `depth` from the drafter. It samples at once, under no mask.
std::vector<StepSpan> spans_that_draft(std::span<const StepSpan> pass, int depth) {
  std::vector<StepSpan> drafting;
  for (const StepSpan& span : pass)
    if (span.neural_drafts() > depth) drafting.emplace_back(span).defer = false;
  return drafting;
}

void expect(bool condition, const char* otherwise) {
  if (!condition) throw std::logic_error(otherwise);
}

bool all_below(std::span<const int32_t> ids, int end) {
  return std::ranges::all_of(ids, [end](int32_t id) { return id >= 0 && id < end; });
}

void check_cache(const StepSpan& span, const RunnerLimits& limits, int pages_seen) {
  const Retention& kept = limits.retention;
  const int end = span.position + length_of(span);
  const auto is_valid = [&](std::span<const int32_t> table, int first, int pool) {
    return std::ssize(table) >= pages_for(max_length(span)) &&
           all_below(reached(table, first, span), pool);
  };
  expect(is_valid(span.pages, pages_seen, limits.pages), "a span lacks valid pages");
  const int in_window = std::max(first_key(span.position, kept.window) / kPageTokens, pages_seen);
  expect(kept.window == 0 || is_valid(span.window_pages, in_window, kept.window_pages),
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

void check_drafts(const StepSpan& span, const RunnerLimits& limits) {
  expect(span.drafts >= 0 && span.drafts <= limits.max_drafts && span.unverified >= 0 &&
             span.unverified <= limits.depth * limits.max_drafts,
         "a span has more drafts than the limit");
  expect(!is_speculative(span) || (span.tokens.size() <= 1 && span.score.empty() && span.sample &&
                                   span.checkpoints.empty()),
         "drafts must follow one decoded token");
  expect(span.guess.empty() ? span.drafts == 0 || limits.drafting.neural
                            : std::ssize(span.guess) == span.unverified + span.drafts &&
                                  all_below(span.guess, limits.vocab),
         "drafts have neither a drafter nor a valid guess");
  expect(!span.defer || (span.drafts <= kMaxDeferredDrafts && span.draft_buffer >= 0 &&
                         span.draft_buffer < kDraftBuffers),
         "deferred drafts do not fit a buffer");
}

void check_pooling(const StepSpan& span, const Pooler& pooler) {
  expect(pools(pooler) ? !span.sample && !span.scoring && !decodes(span) : !span.pool,
         "a span asks for a result that the model does not give");
  expect(!needs_whole_prompts(pooler) || (span.position == 0 && span.pool),
         "a span is not a whole prompt");
}

// Kernels trust their indices, so a caller's mistake must stop here.
void check(std::span<const StepSpan> spans, const RunnerLimits& limits,
           std::span<const SlotHistory> slots) {
  int rows = 0;
  for (const StepSpan& span : spans) {
    rows += length_of(span);
    expect(span.slot >= 0 && span.slot < limits.slots, "a span has no valid slot");
    expect(span.position >= 0 && max_length(span) <= limits.context,
           "a span lies outside the context");
    check_drafts(span, limits);
    check_pooling(span, limits.pooler);
    expect(decodes(span) || (!span.tokens.empty() && !is_speculative(span)),
           "a sampled or draft token is not decoded");
    expect(span.scoring ? !decodes(span) : span.score.empty(), "only a scoring prefill has scores");
    check_cache(span, limits, slots[span.slot].pages);
    expect(all_below(span.tokens, limits.vocab) && all_below(span.score, limits.vocab),
           "a token is outside the vocabulary");
    expect(std::ssize(span.score) + (span.sample ? 1 : 0) <= length_of(span),
           "a span has more results than tokens");
  }
  expect(rows <= (decodes(spans.front()) ? limits.decode_rows() : limits.step_tokens),
         "a pass has too many tokens");
}

}  // namespace

std::vector<std::span<const StepSpan>> split_into_passes(std::span<const StepSpan> step,
                                                         const RunnerLimits& limits,
                                                         std::span<const SlotHistory> slots) {
  expect(!step.empty() && std::ssize(step) <= limits.slots, "a step has no spans or too many");
  expect(std::ranges::is_sorted(step, {}, pass_of), "a step's spans are out of order");
  std::vector<std::span<const StepSpan>> passes;
  for (int pass = 0; pass < kMaxPasses; ++pass) {
    const auto spans = std::ranges::equal_range(step, pass, {}, pass_of);
    if (!spans.empty()) check(passes.emplace_back(spans), limits, slots);
  }
  return passes;
}

void StepRows::assign(std::span<const StepSpan> pass, const RunnerLimits& limits,
                      std::span<SlotHistory> slots, bool pad) {
  spans.clear();
  after_drafts.clear();
  tokens.clear();
  images.clear();
  guesses.clear();
  guessed.clear();
  needed.clear();
  needed_tokens.clear();
  choices.clear();
  drafts_at_depth.clear();
  end_checkpoints.clear();
  phase = pass.front().phase;
  vocab = output_width(limits.pooler, limits.vocab);
  scoring = pass.front().scoring;
  verifies = std::ranges::any_of(pass, is_speculative);
  has_drafts = std::ranges::any_of(pass, &StepSpan::drafts);
  lists_.resize(limits.slots + 1);
  for (const StepSpan& span : pass) {
    add_span(span, live_state_slot(limits, span.slot), slots[span.slot]);
    spans.back().bidirectional = span.pool && limits.pooler.bidirectional;
    add_rows(span, limits);
    add_images(span);
  }
  const Buckets buckets(limits, has_drafts);
  const auto rows = static_cast<int>(tokens.size());
  const int idle = buckets.holding(rows) - rows;
  const bool fills = pad ? idle >= 0 && (!has_drafts || idle <= limits.context)
                         : idle == 0 && rows <= buckets.most_offloaded();
  has_graph = fills && std::ranges::all_of(pass, [](const StepSpan& span) {
                return decodes(span) && span.tokens.size() <= 1 && span.sample;
              });
  // With drafts, there may be more idle rows than a batch has spans to spare.
  const int each = has_drafts ? idle : 1;
  for (int added = 0; has_graph && added < idle; added += each)
    add_idle_span(each, limits, slots[limits.slots]);
  for (const int row : needed) needed_tokens.push_back(tokens[row]);
}

void StepRows::assign_draft_step(std::span<const StepSpan> pass, int depth, const DrafterRole& role,
                                 const RunnerLimits& limits, std::span<SlotHistory> slots,
                                 bool pad) {
  const int offset = role.has_cache ? depth : 0;
  std::vector<StepSpan> drafting = spans_that_draft(pass, depth);
  for (StepSpan& span : drafting) {
    span.position += offset;
    span.drafts = 0;
  }
  assign(drafting, limits, slots, pad);
  limit_vocabulary(drafting, limits);
  for (size_t i = 0; i < drafting.size(); ++i) {
    const int slot = drafting[i].slot;
    spans[i].device_offset = offset;
    tokens[i] = needed_tokens[i] = PendingTokens::name(limits, slot, depth);
    choices[i] = {.kind = Choice::Kind::kPropose, .slot = slot, .drafts = depth};
  }
}

// A block is only as long as its drafts need, so it stays within the pages of the model's span. It
// has no graph: blocks have too many shapes, and its few layers are enqueued a step ahead.
void StepRows::assign_blocks(std::span<const StepSpan> pass, const DrafterRole& role,
                             const RunnerLimits& limits, std::span<SlotHistory> slots) {
  const std::vector<StepSpan> drafting = spans_that_draft(pass, 0);
  std::vector<StepSpan> blocks = drafting;
  for (StepSpan& block : blocks) block.drafts += role.first_draft_row - 1;
  assign(blocks, limits, slots, false);
  limit_vocabulary(drafting, limits);
  has_graph = false;
  verifies = true;
  needed.clear();
  needed_tokens.clear();
  choices.clear();
  std::ranges::fill(tokens, role.mask_token);
  drafts_at_depth.resize(std::ranges::max(drafting, {}, &StepSpan::drafts).drafts);
  for (int depth = 0; depth < std::ssize(drafts_at_depth); ++depth) {
    for (int i = 0, row = 0; i < std::ssize(drafting); row += spans[i++].tokens) {
      if (drafting[i].drafts <= depth) continue;
      const int slot = drafting[i].slot;
      needed.push_back(row + role.first_draft_row + depth);
      needed_tokens.push_back(PendingTokens::name(limits, slot, depth));
      if (depth == 0) tokens[row] = needed_tokens.back();
      choices.push_back({.kind = Choice::Kind::kPropose, .slot = slot, .drafts = depth});
      ++drafts_at_depth[depth];
    }
  }
}

void StepRows::limit_vocabulary(std::span<const StepSpan> drafting, const RunnerLimits& limits) {
  if (limits.drafting.frequent_tokens > 0 &&
      std::ranges::all_of(drafting, &StepSpan::frequent_drafts))
    vocab = limits.drafting.frequent_tokens;
}

void StepRows::add_span(const StepSpan& span, int state_slot, SlotHistory& history) {
  if (std::exchange(history.drafted, span.drafts > 0))
    after_drafts.push_back(static_cast<int>(spans.size()));
  Lists& own = lists_[spans.size()];
  const auto keep_new = [&](std::span<const int32_t> table, std::vector<int32_t>& kept) {
    if (!table.empty()) table = reached(table, history.pages, span);
    kept.assign(table.begin(), table.end());
  };
  keep_new(span.pages, own.pages);
  keep_new(span.window_pages, own.window_pages);
  own.checkpoints.assign(span.checkpoints.begin(), span.checkpoints.end());
  if (!own.checkpoints.empty() && own.checkpoints.back().position == max_length(span)) {
    end_checkpoints.push_back({own.checkpoints.back().state_slot, state_slot});
    own.checkpoints.pop_back();
  }
  spans.push_back({.position = span.position,
                   .tokens = length_of(span),
                   .pages = own.pages,
                   .window_pages = own.window_pages,
                   .state = state_slot,
                   .checkpoints = own.checkpoints,
                   .slot = span.slot,
                   .first_page = history.pages,
                   .unverified = span.unverified,
                   .drafts = span.drafts});
  history.pages += static_cast<int>(own.pages.size());
}

// For the span and the rows that were added last.
void StepRows::add_images(const StepSpan& span) {
  BatchSpan& added = spans.back();
  std::vector<ImageRange>& overlapped = lists_[spans.size() - 1].images;
  overlapped.clear();
  const int end = span.position + added.tokens;
  for (const PromptImage& image : span.images) {
    if (image.position >= end) break;
    if (image.end() <= span.position) {
      added.rope_offset += image.rope_offset();
      continue;
    }
    const int first = std::max(image.position, span.position);
    const ImageRows& rows = images.emplace_back(ImageRows{
        static_cast<int>(tokens.size()) - (end - first), std::min(image.end(), end) - first,
        image.first_row + first - image.position, image.embeddings->request()});
    expect(rows.image->state == EncodedImage::State::kReady &&
               rows.first_token + rows.count <= rows.image->tokens,
           "a span's image has not been encoded");
    overlapped.push_back(image);
    added.bidirectional_images = rows.image->attention != ImageAttention::kCausal;
  }
  added.images = overlapped;
}

// From position 0 a span reads no earlier key or state, so all idle ones can share their memory.
void StepRows::add_idle_span(int rows, const RunnerLimits& limits, SlotHistory& history) {
  const std::vector<Token> zeros(rows);
  add_span({.slot = limits.slots,
            .tokens = zeros,
            .pages = {&limits.pages, 1},
            .window_pages = {&limits.retention.window_pages, 1}},
           live_state_slot(limits, limits.slots), history);
  for (const Token token : zeros) {
    needed.push_back(static_cast<int32_t>(tokens.size()));
    tokens.push_back(token);
  }
}

void StepRows::add_rows(const StepSpan& span, const RunnerLimits& limits) {
  using enum Choice::Kind;
  const auto first = static_cast<int>(tokens.size());
  const int length = length_of(span);
  tokens.insert(tokens.end(), span.tokens.begin(), span.tokens.end());
  for (auto row = static_cast<int>(span.tokens.size()); row < length; ++row)
    tokens.push_back(PendingTokens::name(limits, span.slot, row));
  if (!span.guess.empty()) {
    guesses.push_back({span.slot, span.position, static_cast<int>(guessed.size()), span.drafts});
    guessed.insert(guessed.end(), span.guess.begin(), span.guess.end());
  }

  const auto need = [&](int row, const Choice& choice) {
    needed.push_back(first + row);
    choices.push_back(choice);
  };
  for (int row = 0; row < std::ssize(span.score); ++row)
    need(row, {.kind = kScore, .slot = span.slot, .known = span.score[row]});
  if (is_speculative(span)) {
    for (int row = 0; row < length; ++row)
      need(row, {.kind = span.defer ? kDefer : kVerify,
                 .slot = span.slot,
                 .drafts = row,
                 .draft_buffer = span.draft_buffer});
  } else if (span.sample) {
    need(length - 1, {span.defer ? kDefer : kSample, span.slot, span.position + length});
  } else if (span.pool) {
    needed.push_back(first + (limits.pooler.pooling == Pooling::kFirst ? 0 : length - 1));
  }
}

}  // namespace tessera
