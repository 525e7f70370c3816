// The scheduling policy, as pure functions of a snapshot: no clock, lock, cache or device.
// docs/internals/scheduler.md gives the reasons.
#pragma once

#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "kvcache/checkpoint_store.h"
#include "runtime/runner.h"
#include "scheduler/speculation/draft_planner.h"

namespace tessera {

// A sequence that has a slot. It holds pages for all its known tokens, so only decoding takes more.
struct RunningView {
  int position = 0;        // Its committed length.
  int unscheduled = 0;     // Tokens that could be launched now; 0 while it waits for a step.
  bool decoding = false;   // Past prefill: its one unscheduled token is one that it sampled.
  int next_pages = 0;      // Pages that decoding this token takes.
  bool will_grow = false;  // It may need another page before it ends.
  int passed_over = 0;     // Steps since it was last the first prefill of a step.
  // Tokens until a queued sequence can share its prefix.
  int awaited_in = std::numeric_limits<int>::max();
  bool deferred = false;  // Its sampling is deferred: nothing is unscheduled until its mask comes.
  // Steps launched since its own last one.
  int64_t idle_steps = std::numeric_limits<int>::max();
  bool scoring = false;        // Its prompt is scored.
  DraftOffer drafts;           // Those that may follow its decoded token,
  int draft_pages = 0;         // the pages that they take beyond next_pages,
  bool defers_drafts = false;  // and whether they take a buffer while they wait for masks.
  // After a pre-emption: its unscheduled tokens are ones that it generated, to be decoded again.
  bool replaying = false;
  int pages = 0;              // That it holds.
  bool awaits_image = false;  // `unscheduled` stops short of an image that is not encoded yet.
  std::span<const PromptImage> whole_images;  // No chunk may end within one of these.
};

struct Snapshot {
  std::vector<RunningView> running;  // By rank: the highest priority first.
  int available_pages = 0;
  bool pages_returning = false;  // A sequence has left, and its last step is still in flight.
  int draft_buffers = 0;         // Those that are free.
  DraftCost draft_cost;
  int arrivals = 0;  // Sequences that wait for admission, and for which there are free slots.
};

// A queued sequence, for which there is a free slot.
struct Applicant {
  int higher_priority = 0;  // How many running sequences outrank it.
  int unscheduled = 0;      // Tokens that the prefix cache lacks.
  int pages = 0;            // What all its known tokens take from the available pages.
};

enum class Admission : uint8_t {
  kAdmit,
  kNoBudget,  // No token budget: it would idle in its slot. Lower priorities may pass it.
  kNoPages,   // Lower priorities pass it only as may_pass() allows.
};

struct PlannedSpan {
  int sequence = 0;  // An index into Snapshot::running.
  int tokens = 0;
  int drafts = 0;  // Rows after its tokens.
};

// Either a step or a pre-emption, after which the caller plans again. With neither, the caller
// waits for a step in flight.
struct StepPlan {
  std::vector<PlannedSpan> spans;  // Decodes, replays, then prefill chunks in the order served.
  std::optional<int> preempt;
};

// What plan_checkpoints() needs to know of a sequence.
struct CheckpointView {
  int prompt_length = 0;
  int known = 0;                  // Its prompt, and what it has generated.
  std::span<const int> branches;  // Where other prompts are known to diverge from it.
};

// A prompt and a reply are each checkpointed at this many final multiples of the interval.
inline constexpr int kEndCheckpoints = 2;
// The next chat turn may drop this many of a prompt's last tokens, such as an open reasoning tag.
inline constexpr int kPromptTail = 16;

Admission plan_admission(const Snapshot& now, const Applicant& applicant,
                         const RunnerLimits& limits);

// Whether a sequence may be admitted before one of higher priority that waits for pages, and which
// `higher_priority` running sequences outrank. Their prompts take `pages` together. It may if the
// other would still fit once those have ended, so it cannot starve.
bool may_pass(const Snapshot& now, int higher_priority, int pages, const RunnerLimits& limits);

StepPlan plan_step(const Snapshot& now, const RunnerLimits& limits);

// The checkpoints to take after position `from` and up to `to`.
std::vector<CheckpointRequest> plan_checkpoints(const CheckpointView& seq, int from, int to,
                                                const Retention& retention);

}  // namespace tessera
