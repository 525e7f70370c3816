#include "scheduler/scheduler.h"

#include <algorithm>
#include <stdexcept>

namespace tessera {
namespace {

// The first of `sequences`, which are in order of rank, that `rank` outranks.
auto first_junior(const std::vector<SequencePtr>& sequences, Rank rank) {
  return std::ranges::upper_bound(sequences, rank, {}, &Sequence::rank);
}

// Whether a queued sequence still waits for its leader. If so, the leader is told to hurry.
bool awaits_leader(const Sequence& seq) {
  const SequencePtr leader = seq.leader.lock();
  if (!leader || leader->slot == Sequence::kNoSlot || leader->position >= seq.leader_position) {
    return false;
  }
  if (leader->awaited_position <= leader->position ||
      leader->awaited_position > seq.leader_position) {
    leader->awaited_position = seq.leader_position;
  }
  return true;
}

}  // namespace

Scheduler::Scheduler(Runner& runner, int page_tokens)
    : runner_(runner), limits_(runner.limits()), cache_(limits_.pages, page_tokens) {
  for (int slot = limits_.slots - 1; slot >= 0; --slot) free_slots_.push_back(slot);
}

void Scheduler::add(const SequencePtr& seq) {
  const int uncached = seq->known() - cache_.find(seq->reusable()).position;
  seq->rank = {tokens_launched_ + uncached, arrivals_++};
  queued_.emplace(seq->rank, seq);
  may_admit_ = true;
}

void Scheduler::drop_cancelled() {
  for (const SequencePtr& seq : sequences()) {
    if (seq->channel->cancelled(seq->choice)) abort(seq, Finish::kCancelled);
  }
}

void Scheduler::end_all(Finish finish, const std::string& error) {
  for (const SequencePtr& seq : sequences()) abort(seq, finish, error);
}

void Scheduler::advance() {
  if (idle()) return;
  // A result that is there goes first: launching may take as long as the step itself.
  const bool must_collect =
      !in_flight_.empty() && (std::ssize(in_flight_) >= depth() || runner_.ready());
  if (must_collect || !launch_step()) collect_step();
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.running = static_cast<int>(running_.size());
  stats.queued = static_cast<int>(queued_.size());
  for (const SequencePtr& seq : leaving_) stats.queued += seq->ended ? 0 : 1;
  stats.pages_used = cache_.used_pages();
  stats.pages_cached = cache_.cached_pages();
  return stats;
}

void Scheduler::deliver() {
  for (auto& [channel, update] : std::exchange(outbox_, {})) channel->push(std::move(update));
}

Snapshot Scheduler::snapshot() const {
  Snapshot now{.available_pages = cache_.available_pages(), .pages_returning = !leaving_.empty()};
  now.running.reserve(running_.size());
  for (const SequencePtr& seq : running_) {
    RunningView view{.position = seq->position,
                     .unscheduled = seq->unscheduled(),
                     .decoding = seq->decoding && seq->unscheduled() > 0,
                     .next_pages = cache_.cost(seq->lease, seq->position + 1),
                     .will_grow = cache_.cost(seq->lease, seq->final_length()) > 0,
                     .passed_over = seq->passed_over};
    if (seq->awaited_position > seq->position) {
      view.awaited_in = seq->awaited_position - seq->position;
    }
    now.running.push_back(view);
  }
  return now;
}

// All that have not ended.
std::vector<SequencePtr> Scheduler::sequences() const {
  std::vector<SequencePtr> all = running_;
  for (const auto& [rank, seq] : queued_) all.push_back(seq);
  for (const SequencePtr& seq : leaving_) {
    if (!seq->ended) all.push_back(seq);
  }
  return all;
}

// With steps in flight, the device's timing decides which choices share a step, and that can
// change their last bits. So a request with several, alone and promised the same bits, has none.
int Scheduler::depth() const {
  const auto& step = in_flight_.back();
  const Sequence& first = *step.front().seq;
  if (first.request->cache_prompt || first.channel->choices() == 1) return limits_.depth;
  const bool alone = std::ranges::all_of(
      running_, [&](const SequencePtr& seq) { return seq->request == first.request; });
  return alone ? 1 : limits_.depth;
}

// Admission.

void Scheduler::admit() {
  Snapshot now = snapshot();
  for (auto next = queued_.begin(); next != queued_.end() && !free_slots_.empty();) {
    const SequencePtr seq = (next++)->second;
    if (awaits_leader(*seq)) continue;
    Hit hit = cache_.find(seq->reusable());
    const Applicant applicant{
        .seniors = static_cast<int>(first_junior(running_, seq->rank) - running_.cbegin()),
        .unscheduled = seq->known() - hit.position,
        .pages = cache_.cost(hit, seq->known())};
    const Admission verdict = plan_admission(now, applicant, limits_);
    if (verdict == Admission::kNoBudget || follow_leader(*seq, hit.position)) continue;
    if (verdict == Admission::kNoPages) return;
    start(seq, std::move(hit));
    now = snapshot();
  }
}

// Keeps a sequence queued if a running one is about to compute more of it than is `cached`.
bool Scheduler::follow_leader(Sequence& seq, int cached) {
  seq.leader.reset();
  seq.leader_position = cached;
  for (const SequencePtr& other : running_) {
    if (seq.scoring() && other->scores == seq.scores) return true;
    if (other->decoding) continue;
    const auto mine = seq.reusable();
    const auto common = std::ranges::mismatch(mine, other->tokens).in1 - mine.begin();
    const int shared = cache_.resume_point(static_cast<int>(common));
    if (shared > std::max(seq.leader_position, other->position)) {
      seq.leader = other;
      seq.leader_position = shared;
    }
  }
  return awaits_leader(seq);
}

void Scheduler::start(const SequencePtr& seq, Hit hit) {
  queued_.erase(seq->rank);
  running_.insert(first_junior(running_, seq->rank), seq);
  seq->slot = free_slots_.back();
  free_slots_.pop_back();
  seq->position = hit.position;
  seq->decoding = false;
  seq->lease = cache_.acquire(std::move(hit));
  cache_.extend(seq->lease, seq->known());
  if (!seq->admitted) {
    seq->admitted = Clock::now();
    seq->cached_tokens = seq->position;
    totals_.cached_tokens += seq->position;
  }
  runner_.start(seq->slot, seq->sampling(), std::span(seq->tokens).subspan(seq->prompt_length));
}

// Steps.

// False if nothing can run until a step in flight retires.
bool Scheduler::launch_step() {
  StepPlan plan;
  while (true) {
    if (std::exchange(may_admit_, false)) admit();
    plan = plan_step(snapshot(), limits_);
    if (!plan.preempt) break;
    ++totals_.preemptions;
    vacate(SequencePtr(running_[*plan.preempt]));
  }
  if (plan.spans.empty()) return false;

  for (const SequencePtr& seq : running_) seq->passed_over += seq->decoding ? 0 : 1;
  const auto lead = std::ranges::find_if(
      plan.spans, [&](const PlannedSpan& span) { return !running_[span.sequence]->decoding; });
  if (lead != plan.spans.end()) {
    running_[lead->sequence]->passed_over = 0;
    may_admit_ = true;
  }

  std::vector<StepSpan> spans;
  auto& launched = in_flight_.emplace_back();
  for (const auto [index, tokens] : plan.spans) {
    const StepSpan& span = spans.emplace_back(take_span(*running_[index], tokens));
    launched.push_back(
        {running_[index], span.position, static_cast<int>(span.score.size()), span.sample});
  }
  runner_.launch(spans);
  ++totals_.steps;
  for (const LaunchedSpan& span : launched) publish(*span.seq);
  return true;
}

// Moves a sequence on by `tokens`. Its last token always samples, if only to mark the end.
StepSpan Scheduler::take_span(Sequence& seq, int tokens) {
  const int end = seq.position + tokens;
  cache_.extend(seq.lease, end);
  StepSpan span{.slot = seq.slot,
                .position = seq.position,
                .pages = std::span(seq.lease.pages).first(cache_.pages_for(end)),
                .sample = end >= seq.known()};
  if (end <= seq.known()) span.tokens = std::span(seq.tokens).subspan(seq.position, tokens);
  if (!seq.decoding && seq.scoring() && end > std::ssize(*seq.scores)) {
    span.score = std::span(seq.tokens).subspan(seq.position + 1, tokens - (span.sample ? 1 : 0));
  }

  tokens_launched_ += tokens;
  if (!seq.decoding) totals_.prompt_tokens += tokens;
  seq.position = end;
  ++seq.steps_in_flight;
  if (span.sample) {
    ++seq.samples_in_flight;
    seq.decoding = true;
  }
  return span;
}

void Scheduler::collect_step() {
  if (in_flight_.empty()) throw std::logic_error("no request can be scheduled");
  const StepResult result = runner_.collect();
  const std::vector<LaunchedSpan> spans = std::move(in_flight_.front());
  in_flight_.pop_front();
  totals_.tiles.visited += result.tiles.visited;
  totals_.tiles.skipped += result.tiles.skipped;

  size_t next = 0;
  for (const LaunchedSpan& span : spans) {
    const size_t count = span.scored + (span.sampled ? 1 : 0);
    if (next + count > result.samples.size()) throw std::logic_error("a step lacks samples");
    Sequence& seq = *span.seq;
    if (!seq.ended) accept(span, std::span(result.samples).subspan(next, count));
    next += count;
    seq.samples_in_flight -= span.sampled ? 1 : 0;
    if (--seq.steps_in_flight == 0 && seq.slot == Sequence::kNoSlot) retire(span.seq);
  }
}

void Scheduler::accept(const LaunchedSpan& span, std::span<const SampleResult> samples) {
  Sequence& seq = *span.seq;
  if (!std::ranges::all_of(samples, &SampleResult::finite)) {
    cache_.distrust(seq.lease);
    abort(span.seq, Finish::kError, "the model produced logits that are not finite");
    return;
  }
  for (int i = 0; i < span.scored; ++i) {
    // After a pre-emption, a span may begin with tokens that have been scored.
    if (span.position + i == std::ssize(*seq.scores)) seq.scores->push_back(samples[i]);
    may_admit_ = true;
  }
  if (span.sampled) emit(span.seq, samples.back());
}

void Scheduler::emit(const SequencePtr& seq, const SampleResult& sample) {
  Update update{.choice = seq->choice};
  if (!seq->first_token) {
    seq->first_token = Clock::now();
    update.prompt_scores = seq->scores;
  }
  if (seq->max_tokens > 0) {
    update.token = sample;
    seq->tokens.push_back(sample.token);
    ++totals_.generated_tokens;
    publish(*seq);
  }
  const auto& stops = seq->request->stop_tokens;
  if (update.token && std::ranges::find(stops, sample.token) != stops.end()) {
    update.outcome = end(seq, Finish::kStop);
  } else if (seq->generated() == seq->max_tokens) {
    update.outcome = end(seq, Finish::kLength);
  }
  outbox_.emplace_back(seq->channel, std::move(update));
}

// Steps run in order, so a page can be shared once it is launched and its tokens are known here.
void Scheduler::publish(Sequence& seq) {
  cache_.publish(seq.lease, std::span(seq.tokens).first(std::min(seq.position, seq.known())));
}

// Leaving.

Outcome Scheduler::end(const SequencePtr& seq, Finish finish) {
  seq->ended = true;
  queued_.erase(seq->rank);
  if (seq->slot != Sequence::kNoSlot) vacate(seq);
  may_admit_ = true;
  return seq->outcome(finish);
}

void Scheduler::abort(const SequencePtr& seq, Finish finish, const std::string& error) {
  Outcome outcome = end(seq, finish);
  outcome.error = error;
  outbox_.emplace_back(seq->channel, Update{.choice = seq->choice, .outcome = std::move(outcome)});
}

// The slot is free at once, and the pages when the sequence's last step retires.
void Scheduler::vacate(const SequencePtr& seq) {
  free_slots_.push_back(std::exchange(seq->slot, Sequence::kNoSlot));
  std::erase(running_, seq);
  leaving_.push_back(seq);
  if (seq->steps_in_flight == 0) retire(seq);
}

void Scheduler::retire(const SequencePtr& seq) {
  std::erase(leaving_, seq);
  cache_.release(seq->lease);
  if (!seq->ended) queued_.emplace(seq->rank, seq);
  may_admit_ = true;
}

}  // namespace tessera
