// Carries out the planner's decisions: it owns the slots, the KV cache and the steps in flight.
// It has no thread or lock, so a test can replay any history. docs/internals/scheduler.md has its
// invariants.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvcache/kv_cache.h"
#include "scheduler/backlog.h"
#include "scheduler/engine.h"
#include "scheduler/planner.h"
#include "scheduler/sequence.h"
#include "scheduler/step_sizer.h"

namespace tessera {

// What a call of Scheduler::advance() did.
enum class Iteration : uint8_t {
  kStepEnded,    // It collected a forward pass.
  kAwaitsMask,   // Nothing: call again once a grammar matcher is ready, or `patient` is false.
  kAwaitsDisk,   // Nothing: call again soon.
  kAwaitsImage,  // Likewise.
  kOther,
};

class Scheduler {
 public:
  Scheduler(Runner& runner, int page_tokens, const TierOptions& tiers = {});

  void add(const SequencePtr& seq);
  void drop_cancelled();
  // Ends every sequence. The steps in flight remain.
  void end_all(Finish finish, const std::string& error = {});

  bool idle() const {
    return queued_.empty() && running_.empty() && in_flight_.empty() && !cache_.disk_is_busy();
  }
  void swap_out() { cache_.swap_out(); }  // While idle().
  // Launches one step or collects one, unless idle(). Throws if the runner does.
  // `patient` says that the device has work for a while yet, so the next step can wait for masks.
  Iteration advance(bool patient = false);
  // The matchers that have come to need GrammarMatcher::work() since the last call.
  std::vector<MatcherPtr> take_matchers() { return std::exchange(matchers_, {}); }

  EngineStats stats() const;
  void deliver();  // Sends the Updates that have been made since the last call.

 private:
  struct LaunchedSpan {
    SequencePtr seq;
    int position = 0;
    int tokens = 0;
    int scored = 0;
    bool sampled = false;
    int drafts = 0;    // Those that this step verifies.
    int proposed = 0;  // By the drafter, with any that a grammar ruled out.
    int deferred_drafts = 0;
    bool pooled = false;
  };

  struct InFlightStep {
    bool forward = false;  // Otherwise the step only samples deferred tokens.
    std::vector<LaunchedSpan> spans;
    std::optional<TimedStep> timed;
    StepSizer::Step prefill;
  };

  Snapshot snapshot() const;
  RunningView view_of(const Sequence& seq) const;
  int arrivals() const;
  std::vector<SequencePtr> sequences() const;
  int forward_steps_in_flight() const;
  int sampling_steps_in_flight() const;

  void enqueue(const SequencePtr& seq);
  void admit();
  Admission consider(const SequencePtr& seq, const Snapshot& now, const Sequence* blocked);
  bool follow_leader(Sequence& seq, int cached);
  void start(const SequencePtr& seq, const Hit& hit);

  bool launch_step();
  bool poll_images();
  void offer_drafts(Snapshot& now);
  StepSpan take_span(Sequence& seq, int tokens, int drafts);
  std::vector<StateCheckpoint> prepare_cache(Sequence& seq, int rows);
  Iteration collect_step();
  void accept(const LaunchedSpan& span, std::span<const SampleResult> samples);
  void accept_pooled(const SequencePtr& seq, std::span<const float> result);
  void report_progress(const LaunchedSpan& span);
  void count_drafts(const LaunchedSpan& span, int accepted);
  void emit(const SequencePtr& seq, const SampleResult& sample, bool was_drafted);

  void defer(Sequence& seq, StepSpan& span);
  std::vector<int> free_draft_buffers() const;
  void match_drafts();
  bool sample_deferred();

  void publish(Sequence& seq);
  Outcome end(const SequencePtr& seq, Finish finish);
  void abort(const SequencePtr& seq, Finish finish, const std::string& error = {});
  void fail_request(const Sequence& culprit, const std::string& error);
  void vacate(const SequencePtr& seq);
  void retire(const SequencePtr& seq);

  Runner& runner_;
  RunnerLimits limits_;  // The runner's, but for busy_step_tokens, which sizer_ sets.
  StepSizer sizer_;
  KvCache cache_;
  Speculator speculator_;
  std::vector<int> free_slots_;

  // A sequence is in one of these four. Those leaving have no slot, but steps in flight.
  Backlog backlog_;
  std::map<Rank, SequencePtr> queued_;
  std::vector<SequencePtr> running_;  // By rank.
  std::vector<SequencePtr> leaving_;

  std::deque<InFlightStep> in_flight_;
  std::vector<MatcherPtr> matchers_;
  std::vector<std::pair<std::shared_ptr<Channel>, Update>> outbox_;
  bool may_admit_ = false;  // Something has happened that could let a queued sequence in.
  int64_t tokens_launched_ = 0;
  int64_t arrivals_ = 0;  // In the queue.
  EngineStats totals_;
};

}  // namespace tessera
