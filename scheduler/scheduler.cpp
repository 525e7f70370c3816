#include "scheduler/scheduler.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "models/step/pooling.h"

namespace tessera {
namespace {

std::optional<TimedStep> timed_step(std::span<const StepSpan> spans, const Drafting& drafting) {
  TimedStep step{.sequences = static_cast<int>(spans.size())};
  for (const StepSpan& span : spans) {
    if (span.phase == Phase::kPrefill || span.tokens.size() > 1) return std::nullopt;
    step.drafts += span.drafts;
    step.drafter_steps = std::max(step.drafter_steps, drafting.steps_for(span.neural_drafts()));
  }
  return step;
}

}  // namespace

Scheduler::Scheduler(Runner& runner, int page_tokens, const TierOptions& tiers)
    : runner_(runner),
      limits_(runner.limits()),
      sizer_(limits_.busy_step_tokens),
      cache_(limits_.pages, page_tokens, limits_.retention, limits_.prompts_reuse_replies,
             needs_whole_prompts(limits_.pooler) ? TierOptions{} : tiers),
      speculator_(limits_) {
  for (int slot = limits_.slots - 1; slot >= 0; --slot) free_slots_.push_back(slot);
}

void Scheduler::add(const SequencePtr& seq) {
  if (!backlog_.hold(seq)) enqueue(seq);
}

void Scheduler::drop_cancelled() {
  for (const SequencePtr& seq : sequences()) {
    if (seq->channel->cancelled(seq->choice)) abort(seq, Finish::kCancelled);
  }
}

void Scheduler::end_all(Finish finish, const std::string& error) {
  for (const SequencePtr& seq : sequences()) abort(seq, finish, error);
}

Iteration Scheduler::advance(bool patient) {
  may_admit_ |= cache_.poll_disk();
  if (idle()) return Iteration::kOther;
  // Collect a finished step first: launching may take as long as the step itself.
  if (!in_flight_.empty() && (forward_steps_in_flight() >= limits_.depth || runner_.ready()))
    return collect_step();

  match_drafts();
  const bool mask_due = std::ranges::any_of(running_, &Sequence::awaits_masks);
  const bool hold_back = mask_due && patient && forward_steps_in_flight() > 0;
  if (!hold_back && (sample_deferred() || launch_step())) return Iteration::kOther;
  // A mask follows from the token before it, which may have yet to be collected.
  if (in_flight_.empty() ? mask_due : hold_back && sampling_steps_in_flight() == 0)
    return Iteration::kAwaitsMask;
  if (in_flight_.empty() && cache_.disk_is_busy()) return Iteration::kAwaitsDisk;
  const auto awaits_image = [](const SequencePtr& seq) { return seq->images.is_waiting(); };
  if (in_flight_.empty() && std::ranges::any_of(running_, awaits_image))
    return Iteration::kAwaitsImage;
  return collect_step();
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.running = static_cast<int>(running_.size());
  stats.queued = static_cast<int>(queued_.size()) + backlog_.size();
  int& leaving = pools(limits_.pooler) ? stats.running : stats.queued;
  for (const SequencePtr& seq : leaving_) leaving += seq->ended ? 0 : 1;
  stats.pages_used = cache_.used_pages();
  stats.pages_cached = cache_.cached_pages();
  stats.busy_step_tokens = limits_.busy_step_tokens;
  stats.tiers = cache_.tier_stats();
  stats.slots.reserve(running_.size());
  for (const SequencePtr& seq : running_)
    stats.slots.push_back({.slot = seq->slot,
                           .decoding = seq->decoding,
                           .prompt_tokens = seq->prompt_length,
                           .position = seq->committed,
                           .generated_tokens = seq->generated()});
  return stats;
}

void Scheduler::deliver() {
  for (auto& [channel, update] : std::exchange(outbox_, {})) channel->push(std::move(update));
}

Snapshot Scheduler::snapshot() const {
  Snapshot now{.available_pages = cache_.available_pages(),
               .pages_returning = !leaving_.empty(),
               .arrivals = arrivals()};
  now.running.reserve(running_.size());
  for (const SequencePtr& seq : running_) now.running.push_back(view_of(*seq));
  return now;
}

RunningView Scheduler::view_of(const Sequence& seq) const {
  const int unscheduled =
      seq.images.available(seq.committed, seq.unscheduled(limits_.retention), limits_);
  RunningView view{.position = seq.committed,
                   .unscheduled = unscheduled,
                   .decoding = seq.decoding && unscheduled > 0,
                   .next_pages = cache_.cost(seq.table, seq.scheduled() + 1),
                   .will_grow = cache_.cost(seq.table, seq.final_length()) > 0,
                   .passed_over = seq.passed_over,
                   .deferred = seq.deferred.has_value(),
                   .idle_steps = totals_.steps - 1 - seq.last_step,
                   .scoring = seq.scores != nullptr,
                   .replaying = !seq.decoding && seq.phase() == Phase::kDecode,
                   .pages = static_cast<int>(seq.table.pages.size()),
                   .awaits_image = seq.images.is_waiting()};
  if (limits_.bidirectional_image_tokens > 0) view.whole_images = seq.request->images;
  if (seq.awaited_position > seq.committed) view.awaited_in = seq.awaited_position - seq.committed;
  return view;
}

int Scheduler::arrivals() const {
  return static_cast<int>(std::min(queued_.size() + backlog_.size(), free_slots_.size()));
}

// All sequences that have not ended.
std::vector<SequencePtr> Scheduler::sequences() const {
  std::vector<SequencePtr> all = running_;
  for (const auto& [rank, seq] : queued_) all.push_back(seq);
  backlog_.append_to(all);
  for (const SequencePtr& seq : leaving_) {
    if (!seq->ended) all.push_back(seq);
  }
  return all;
}

int Scheduler::forward_steps_in_flight() const {
  return static_cast<int>(std::ranges::count_if(in_flight_, &InFlightStep::forward));
}

int Scheduler::sampling_steps_in_flight() const {
  return static_cast<int>(in_flight_.size()) - forward_steps_in_flight();
}

// Steps.

// False if nothing can run until a step in flight retires.
bool Scheduler::launch_step() {
  StepPlan plan;
  while (true) {
    if (std::exchange(may_admit_, false)) admit();
    if (!poll_images()) return true;
    Snapshot now = snapshot();
    offer_drafts(now);
    plan = plan_step(now, limits_);
    if (!plan.preempt) break;
    ++totals_.preemptions;
    vacate(SequencePtr(running_[*plan.preempt]));
  }
  if (plan.spans.empty()) return false;

  const auto prefills = [](const SequencePtr& seq) { return seq->phase() == Phase::kPrefill; };
  for (const SequencePtr& seq : running_) seq->passed_over += prefills(seq) ? 1 : 0;
  const auto lead = std::ranges::find_if(
      plan.spans, [&](const PlannedSpan& span) { return prefills(running_[span.sequence]); });
  if (lead != plan.spans.end()) {
    running_[lead->sequence]->passed_over = 0;
    may_admit_ = true;
  }

  std::vector<StepSpan> spans;
  std::vector<std::vector<StateCheckpoint>> checkpoints;
  checkpoints.reserve(plan.spans.size());
  InFlightStep& step = in_flight_.emplace_back(InFlightStep{.forward = true});
  for (const auto [index, tokens, drafts] : plan.spans) {
    Sequence& seq = *running_[index];
    checkpoints.push_back(prepare_cache(seq, tokens + drafts));
    StepSpan& span = spans.emplace_back(take_span(seq, tokens, drafts));
    span.checkpoints = checkpoints.back();
    step.spans.push_back({.seq = running_[index],
                          .position = span.position,
                          .tokens = tokens,
                          .scored = static_cast<int>(span.score.size()),
                          .sampled = span.sample && !span.defer,
                          .drafts = span.defer ? 0 : drafts,
                          .proposed = span.neural_drafts(),
                          .deferred_drafts = span.defer ? drafts : 0,
                          .pooled = span.pool});
  }
  step.timed = timed_step(spans, limits_.drafting);
  step.prefill = sizer_.describe(spans);
  runner_.launch(spans);
  ++totals_.steps;
  for (const LaunchedSpan& span : step.spans) {
    Sequence& seq = *span.seq;
    cache_.slide(seq.table, seq.committed);
    publish(seq);
    if (seq.request->starts_turn && seq.committed == seq.prompt_length)
      cache_.mark_turn(seq.table, seq.prompt_length - kPromptTail);
    if (span.pooled) vacate(span.seq);  // So the next step can have as many prompts.
  }
  cache_.save_ahead();
  return true;
}

// False if that has ended a request.
bool Scheduler::poll_images() {
  for (const SequencePtr& seq : running_) {
    if (const auto error = seq->images.poll(seq->request->images, seq->committed, limits_)) {
      fail_request(*seq, "an image could not be encoded: " + *error);
      return false;
    }
  }
  return true;
}

void Scheduler::offer_drafts(Snapshot& now) {
  const auto decodes =
      static_cast<int>(std::ranges::count(now.running, true, &RunningView::decoding));
  if (limits_.max_drafts == 0 || decodes == 0) return;
  now.draft_buffers = static_cast<int>(free_draft_buffers().size());
  now.draft_cost =
      speculator_.costs().cost((decodes + limits_.concurrent_steps - 1) / limits_.concurrent_steps);
  for (size_t i = 0; i < running_.size(); ++i) {
    Sequence& seq = *running_[i];
    RunningView& view = now.running[i];
    if (!view.decoding) continue;
    view.drafts = speculator_.offer(seq, decodes);
    view.draft_pages =
        cache_.cost(seq.table, seq.scheduled() + 1 + view.drafts.count) - view.next_pages;
    view.defers_drafts = view.drafts.count > 0 && seq.needs_mask(view.drafts.count);
  }
}

// Allocates the pages for a sequence's next rows, and returns the state checkpoints among them.
std::vector<StateCheckpoint> Scheduler::prepare_cache(Sequence& seq, int rows) {
  const int end = seq.scheduled() + rows;
  const std::vector<CheckpointRequest> points = plan_checkpoints(
      {seq.prompt_length, seq.known(), seq.branches}, seq.committed, end, limits_.retention);
  for (const CheckpointRequest& point : points) {
    const int passed = point.position - kEndCheckpoints * limits_.retention.checkpoint_interval;
    if (passed >= seq.prompt_length) cache_.outdate(seq.table, passed);
  }
  cache_.extend(seq.table, end);
  return cache_.prepare(seq.table, end, points);
}

// Advances a sequence by `tokens`. Its last known token is pooled, or else always samples, if only
// to mark the end.
StepSpan Scheduler::take_span(Sequence& seq, int tokens, int drafts) {
  const int end = seq.committed + tokens;
  const int pages = cache_.pages_for(seq.scheduled() + tokens + drafts);
  StepSpan span{.slot = seq.slot,
                .position = seq.committed,
                .pages = std::span(seq.table.pages).first(pages),
                .sample = end >= seq.known() && !pools(limits_.pooler),
                .window_pages = seq.table.window.pages,
                .drafts = drafts,
                .unverified = seq.unverified,
                .phase = seq.phase(),
                .scoring = seq.scores && seq.phase() == Phase::kPrefill,
                .frequent_drafts = seq.drafts.keeps_to_frequent(),
                .images = seq.request->images,
                .pool = end >= seq.known() && pools(limits_.pooler)};
  if (end <= seq.known()) span.tokens = std::span(seq.tokens).subspan(seq.committed, tokens);
  if (span.scoring && seq.scoring() && end > std::ssize(*seq.scores)) {
    span.score = std::span(seq.tokens).subspan(seq.committed + 1, tokens - (span.sample ? 1 : 0));
  }

  if (drafts > 0 && !seq.drafts.neural)
    span.guess = std::span(seq.drafts.guess).first(seq.unverified + drafts);
  if (span.sample && seq.needs_mask(tokens - 1 + drafts)) defer(seq, span);

  tokens_launched_ += tokens;
  if (!seq.decoding) totals_.prompt_tokens += tokens;
  seq.committed = end;
  seq.unverified += drafts;
  seq.last_step = totals_.steps;
  ++seq.steps_in_flight;
  if (span.sample) {
    seq.samples_in_flight += span.defer ? 0 : 1;
    seq.decoding = true;
  }
  return span;
}

Iteration Scheduler::collect_step() {
  if (in_flight_.empty()) throw std::logic_error("no request can be scheduled");
  const StepResult result = runner_.collect();
  InFlightStep step = std::move(in_flight_.front());
  in_flight_.pop_front();
  totals_.tiles.visited += result.tiles.visited;
  totals_.tiles.skipped += result.tiles.skipped;
  if (step.timed) step.timed->seconds = result.seconds;
  if (step.forward) speculator_.costs().add(step.timed);
  sizer_.add(step.prefill, result.seconds);
  limits_.busy_step_tokens = sizer_.busy_step_tokens();

  size_t next = 0;
  size_t verified = 0;
  std::span<const Token> deferred_drafts = result.deferred_drafts;
  std::span<const float> pooled = result.pooled;
  for (const LaunchedSpan& span : step.spans) {
    const int accepted = span.drafts > 0 ? result.accepted.at(verified++) : 0;
    const size_t count = span.scored + (span.sampled ? 1 : 0) + accepted;
    if (next + count > result.samples.size()) throw std::logic_error("a step lacks samples");
    Sequence& seq = *span.seq;
    seq.unverified -= span.drafts;
    seq.committed += accepted;
    if (span.deferred_drafts > 0 && seq.deferred) seq.deferred->arrive(deferred_drafts);
    deferred_drafts = deferred_drafts.subspan(span.deferred_drafts);
    if (span.sampled && !seq.ended) count_drafts(span, accepted);
    if (!seq.ended && seq.request->report_progress && !seq.first_token) report_progress(span);
    if (!seq.ended) accept(span, std::span(result.samples).subspan(next, count));
    next += count;
    if (span.pooled) {
      if (!seq.ended) accept_pooled(span.seq, pooled.first(limits_.pooler.size));
      pooled = pooled.subspan(limits_.pooler.size);
    }
    seq.samples_in_flight -= span.sampled ? 1 : 0;
    if (--seq.steps_in_flight == 0 && seq.slot == Sequence::kNoSlot) retire(span.seq);
  }
  cache_.save_ahead();
  return step.forward ? Iteration::kStepEnded : Iteration::kOther;
}

void Scheduler::accept(const LaunchedSpan& span, std::span<const SampleResult> samples) {
  Sequence& seq = *span.seq;
  if (!std::ranges::all_of(samples, &SampleResult::finite)) {
    cache_.distrust(seq.table);
    abort(span.seq, Finish::kError, "the model produced logits that are not finite");
    return;
  }
  for (int i = 0; i < span.scored; ++i) {
    // After a pre-emption, a span may begin with tokens that have been scored.
    if (span.position + i == std::ssize(*seq.scores)) seq.scores->push_back(samples[i]);
    may_admit_ = true;
  }
  for (size_t i = span.scored; i < samples.size() && !seq.ended; ++i)
    emit(span.seq, samples[i], i + 1 < samples.size());
}

void Scheduler::accept_pooled(const SequencePtr& seq, std::span<const float> result) {
  if (!std::ranges::all_of(result, [](float value) { return std::isfinite(value); })) {
    cache_.distrust(seq->table);
    abort(seq, Finish::kError, "the model produced a result that is not finite");
    return;
  }
  Update update = seq->next_update();
  update.pooled.assign(result.begin(), result.end());
  update.outcome = end(seq, Finish::kStop);
  outbox_.emplace_back(seq->channel, std::move(update));
}

// The first report, of the cached tokens alone, lets a client draw its bar from there.
void Scheduler::report_progress(const LaunchedSpan& span) {
  const Sequence& seq = *span.seq;
  const Clock::time_point now = Clock::now();
  const auto report = [&](int processed) {
    const PromptProgress progress{seq.prompt_length, seq.cached_tokens, processed,
                                  now - seq.admitted.value_or(now)};
    outbox_.emplace_back(seq.channel,
                         Update{.choice = seq.choice, .time = now, .progress = progress});
  };
  if (span.position == seq.cached_tokens) report(span.position);
  if (span.position < seq.prompt_length) report(span.position + span.tokens);
}

void Scheduler::count_drafts(const LaunchedSpan& span, int accepted) {
  speculator_.observe(*span.seq, span.proposed, accepted);
  span.seq->drafted_tokens += span.drafts;
  for (int i = 0; i < span.drafts; ++i) {
    ++totals_.drafted.at(i);
    if (i < accepted) ++totals_.accepted.at(i);
  }
}

void Scheduler::emit(const SequencePtr& seq, const SampleResult& sample, bool was_drafted) {
  Update update = seq->next_update();
  if (seq->max_tokens > 0) {
    update.token = sample;
    seq->tokens.push_back(sample.token);
    speculator_.add_token(*seq, sample.token);
    seq->accepted_tokens += was_drafted ? 1 : 0;
    update.drafted_tokens = seq->drafted_tokens;
    update.accepted_tokens = seq->accepted_tokens;
    ++totals_.generated_tokens;
    publish(*seq);
  }
  const auto& stops = seq->request->stop_tokens;
  if (update.token && std::ranges::find(stops, sample.token) != stops.end()) {
    update.outcome = end(seq, Finish::kStop);
  } else if (seq->generated() == seq->max_tokens) {
    update.outcome = end(seq, Finish::kLength);
  } else if (seq->matcher && seq->matcher->advance(sample.token)) {
    matchers_.push_back(seq->matcher);
  }
  outbox_.emplace_back(seq->channel, std::move(update));
}

// Steps run in order, so a page can be shared once it is launched and its tokens are known here.
void Scheduler::publish(Sequence& seq) {
  if (!seq.cached) return;
  cache_.publish(seq.table, std::span(seq.tokens).first(std::min(seq.committed, seq.known())),
                 seq.provenance());
}

// Ending and pre-empting sequences.

Outcome Scheduler::end(const SequencePtr& seq, Finish finish) {
  seq->ended = true;
  queued_.erase(seq->rank);
  if (!seq->admitted) enqueue(backlog_.leave(*seq));
  if (seq->slot != Sequence::kNoSlot) vacate(seq);
  may_admit_ = true;
  return seq->outcome(finish);
}

void Scheduler::abort(const SequencePtr& seq, Finish finish, const std::string& error) {
  Outcome outcome = end(seq, finish);
  outcome.error = error;
  outbox_.emplace_back(seq->channel, Update{.choice = seq->choice, .outcome = std::move(outcome)});
}

void Scheduler::fail_request(const Sequence& culprit, const std::string& error) {
  const std::shared_ptr<const Request> request = culprit.request;
  for (const SequencePtr& seq : sequences()) {
    if (seq->request == request) abort(seq, Finish::kError, error);
  }
}

// The slot and its window are free at once, and the pages when the sequence's last step retires.
void Scheduler::vacate(const SequencePtr& seq) {
  cache_.stop(seq->table);
  if (seq->deferred) seq->unverified -= seq->deferred->drafts;
  seq->deferred.reset();
  seq->images = {};
  free_slots_.push_back(std::exchange(seq->slot, Sequence::kNoSlot));
  std::erase(running_, seq);
  leaving_.push_back(seq);
  if (seq->steps_in_flight == 0) retire(seq);
}

void Scheduler::retire(const SequencePtr& seq) {
  std::erase(leaving_, seq);
  cache_.release(seq->table, !seq->ended);
  if (!seq->ended) queued_.emplace(seq->rank, seq);
  may_admit_ = true;
}

}  // namespace tessera
