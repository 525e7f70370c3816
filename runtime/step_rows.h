// The spans of one forward pass, flattened on the host. It refers to nothing of its caller's, so
// the devices' threads can take it later.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/drafter_role.h"
#include "runtime/runner.h"
#include "runtime/vision/image_rows.h"

namespace tessera {

// What becomes of one row's logits.
struct Choice {
  enum class Kind : uint8_t { kScore, kSample, kDefer, kVerify, kPropose };

  Kind kind = Kind::kSample;
  int slot = 0;
  int position = 0;      // Of the token that is sampled.
  Token known = 0;       // The token that is scored.
  int drafts = 0;        // Those up to and including this row.
  int draft_buffer = 0;  // See StepSpan.

  bool samples() const { return kind == Kind::kSample || kind == Kind::kVerify; }
};

struct StateCopy {
  int to = 0;
  int from = 0;
};

// What a slot's earlier passes have left on the devices.
struct SlotHistory {
  int pages = 0;         // Entries of its block table.
  bool drafted = false;  // Its last span had drafts.
};

// A span's drafts, as the host guessed them: see StepSpan::guess.
struct HostGuess {
  int slot = 0;
  int position = 0;
  int start = 0;  // In StepRows::guessed.
  int drafts = 0;
};

inline constexpr int kMaxPasses = 3;  // Forward passes in one step.

// Divides a step into its forward passes. Throws std::logic_error unless the spans are valid.
std::vector<std::span<const StepSpan>> split_into_passes(std::span<const StepSpan> step,
                                                         const RunnerLimits& limits,
                                                         std::span<const SlotHistory> slots);

class StepRows {
 public:
  // The vectors keep their capacity. With `pad`, a pass that could replay a graph is filled to its
  // bucket with idle rows. They use the slot, the pages and the state slot just past the limits.
  void assign(std::span<const StepSpan> pass, const RunnerLimits& limits,
              std::span<SlotHistory> slots, bool pad);
  // The drafter's step that proposes draft number `depth`, from 0, for the spans that have one.
  void assign_draft_step(std::span<const StepSpan> pass, int depth, const DrafterRole& role,
                         const RunnerLimits& limits, std::span<SlotHistory> slots, bool pad);
  // The one step in which a drafter of blocks proposes them all.
  void assign_blocks(std::span<const StepSpan> pass, const DrafterRole& role,
                     const RunnerLimits& limits, std::span<SlotHistory> slots);

  Phase phase = Phase::kPrefill;
  std::vector<BatchSpan>
      spans;  // Without their pointers to device memory, which are each stage's own.
  std::vector<int> after_drafts;  // Those of them whose slot's last span had drafts.
  std::vector<Token> tokens;
  std::vector<ImageRows> images;
  std::vector<HostGuess> guesses;
  std::vector<Token> guessed;
  std::vector<int32_t> needed;       // The rows that need logits or are pooled,
  std::vector<Token> needed_tokens;  // their tokens,
  std::vector<Choice> choices;       // and what to do with the logits of each that is not idle.
  int vocab = 0;                     // The tokens that they choose among, or Pooler::size.
  // Of blocks: the choices are every first draft, then the second ones and so on, so many of each.
  // `needed_tokens` are then the tokens before those drafts.
  std::vector<int> drafts_at_depth;
  // Copied after the step. Ops write the other checkpoints.
  std::vector<StateCopy> end_checkpoints;
  bool has_graph = false;  // Each span samples after one decoded token, and the rows fill a bucket.
  bool scoring = false;
  bool verifies = false;  // Some span has drafts, or follows unverified ones: no row exits early.
  bool has_drafts = false;

 private:
  struct Lists {
    std::vector<int32_t> pages, window_pages;
    std::vector<StateCheckpoint> checkpoints;
    std::vector<ImageRange> images;
  };

  void limit_vocabulary(std::span<const StepSpan> drafting, const RunnerLimits& limits);
  void add_span(const StepSpan& span, int state_slot, SlotHistory& history);
  void add_rows(const StepSpan& span, const RunnerLimits& limits);
  void add_images(const StepSpan& span);
  void add_idle_span(int rows, const RunnerLimits& limits, SlotHistory& history);

  std::vector<Lists> lists_;  // The storage that each of `spans` points into.
};

}  // namespace tessera
