// Deferred sampling: how the Scheduler samples the spans that wait for a grammar's masks.
#include <algorithm>
#include <numeric>

#include "scheduler/scheduler.h"

namespace tessera {

void Scheduler::defer(Sequence& seq, StepSpan& span) {
  span.defer = true;
  if (span.drafts == 0) {
    seq.deferred.emplace();
    return;
  }
  span.draft_buffer = free_draft_buffers().at(0);
  seq.deferred = {span.drafts, span.neural_drafts(), span.draft_buffer,
                  Deferral::Drafts::kOnDevice};
}

std::vector<int> Scheduler::free_draft_buffers() const {
  std::vector<int> buffers(kDraftBuffers);
  std::iota(buffers.begin(), buffers.end(), 0);
  for (const SequencePtr& seq : running_)
    if (seq->deferred && seq->deferred->drafts > 0) std::erase(buffers, seq->deferred->buffer);
  return buffers;
}

// Hands the drafts that have arrived to their matchers, once those know every token before them.
void Scheduler::match_drafts() {
  for (const SequencePtr& seq : running_) {
    std::optional<Deferral>& deferred = seq->deferred;
    if (!deferred || deferred->stage != Deferral::Drafts::kArrived || !seq->matcher_is_current())
      continue;
    deferred->stage = Deferral::Drafts::kMatched;
    if (seq->matcher->error()) continue;
    seq->matcher->follow(std::move(deferred->tokens));
    matchers_.push_back(seq->matcher);
  }
}

// Launches the deferred samples whose masks are ready. False if there are none.
bool Scheduler::sample_deferred() {
  if (sampling_steps_in_flight() >= limits_.depth) return false;
  std::vector<SequencePtr> ready;
  for (const SequencePtr& seq : running_) {
    if (!seq->has_masks()) continue;
    if (const std::optional<std::string>& error = seq->matcher->error()) {
      fail_request(*seq, "the reply could not be constrained: " + *error);
      return true;
    }
    ready.push_back(seq);
  }
  if (ready.empty()) return false;

  InFlightStep& step = in_flight_.emplace_back();
  std::vector<DeferredSample> samples;
  const int words = mask_words(limits_.vocab);
  int spare_rows = limits_.verify_rows() - static_cast<int>(ready.size());
  for (const SequencePtr& seq : ready) {
    const Deferral deferred = std::exchange(seq->deferred, std::nullopt).value_or(Deferral{});
    const std::span<const uint32_t> masks = seq->matcher->masks();
    const int drafts =
        std::min({deferred.drafts, static_cast<int>(masks.size()) / words - 1, spare_rows});
    spare_rows -= drafts;
    samples.push_back({seq->slot, seq->committed, masks.first(size_t{1U + drafts} * words),
                       deferred.drafts > 0 ? std::optional(deferred.buffer) : std::nullopt});
    step.spans.push_back(
        {.seq = seq, .sampled = true, .drafts = drafts, .proposed = deferred.proposed});
    seq->unverified -= deferred.drafts - drafts;
    ++seq->samples_in_flight;
    ++seq->steps_in_flight;
  }
  runner_.sample_deferred(samples);
  return true;
}

}  // namespace tessera
