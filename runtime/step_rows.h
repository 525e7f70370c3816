// A step's spans, checked and flattened on the host. It refers to nothing of its caller's, so the
// devices' threads can take it later.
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
  enum class Kind : uint8_t { kScore, kSample, kDefer };

  Kind kind = Kind::kSample;
  int slot = 0;
  int position = 0;  // Of the token that is sampled.
  Token known = 0;   // The token that is scored.
};

struct StateCopy {
  int to = 0;
  int from = 0;
};

class StepRows {
 public:
  // Throws std::logic_error unless the spans are valid. The vectors keep their capacity.
  void assign(std::span<const StepSpan> step, const RunnerLimits& limits);

  std::vector<BatchSpan> spans;
  std::vector<Token> tokens;
  std::vector<int32_t> needed;       // The rows that need logits,
  std::vector<Token> needed_tokens;  // their tokens,
  std::vector<Choice> choices;       // and what to do with each.
  // Copied after the step. Ops write the other checkpoints.
  std::vector<StateCopy> end_checkpoints;
  bool only_decodes = false;
  bool scores = false;
  bool keep_logits = false;

 private:
  struct Lists {
    std::vector<int32_t> pages, window_pages;
    std::vector<StateCheckpoint> checkpoints;
  };

  void add(const StepSpan& span, int state_slot);

  std::vector<Lists> lists_;  // The storage that each of `spans` points into.
};

}  // namespace tessera
