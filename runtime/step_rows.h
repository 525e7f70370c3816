// The spans of one forward pass, flattened on the host. It refers to nothing of its caller's, so
// the devices' threads can take it later.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/runner.h"

namespace tessera {

// The state slot of the sequence in `slot`. The checkpoints' state slots come first.
inline int live_state_slot(const RunnerLimits& limits, int slot) {
  return limits.retention.checkpoint_slots + slot;
}

// What becomes of one row's logits.
struct Choice {
  enum class Kind : uint8_t { kScore, kSample, kDefer, kVerify };

  Kind kind = Kind::kSample;
  int slot = 0;
  int position = 0;  // Of the token that is sampled.
  Token known = 0;   // The token that is scored.
  int drafts = 0;    // To verify: the drafts up to and including this row.

  bool samples() const { return kind == Kind::kSample || kind == Kind::kVerify; }
};

struct StateCopy {
  int to = 0;
  int from = 0;
};

inline constexpr int kMaxPasses = 3;  // In one step.

// Divides a step into its forward passes. Throws std::logic_error unless the spans are valid.
// `pages_seen` counts the entries of each slot's block table that earlier passes had.
std::vector<std::span<const StepSpan>> split_into_passes(std::span<const StepSpan> step,
                                                         const RunnerLimits& limits,
                                                         std::span<const int> pages_seen);

class StepRows {
 public:
  // The vectors keep their capacity. With `pad`, a pass that could replay a graph is filled to its
  // bucket with idle rows. They use the slot, the pages and the state slot just past the limits.
  void assign(std::span<const StepSpan> pass, const RunnerLimits& limits, std::span<int> pages_seen,
              bool pad);

  Phase phase = Phase::kPrefill;
  std::vector<BatchSpan> spans;  // Without their device_position, which is each stage's own.
  std::vector<Token> tokens;
  std::vector<int32_t> needed;       // The rows that need logits,
  std::vector<Token> needed_tokens;  // their tokens,
  std::vector<Choice> choices;       // and what to do with each that is not idle.
  // Copied after the step. Ops write the other checkpoints.
  std::vector<StateCopy> end_checkpoints;
  bool has_graph = false;  // Every span is one decoded token that samples, and they fill a bucket.
  bool scoring = false;
  bool verifies = false;

 private:
  struct Lists {
    std::vector<int32_t> pages, window_pages;
    std::vector<StateCheckpoint> checkpoints;
  };

  void add_span(const StepSpan& span, int state_slot, int& pages_seen);
  void add_rows(const StepSpan& span, const RunnerLimits& limits);
  void add_idle_row(const RunnerLimits& limits, int& pages_seen);

  std::vector<Lists> lists_;  // The storage that each of `spans` points into.
};

}  // namespace tessera
