// What the scheduler sees of a model: steps go in, and their tokens come out in the same order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/offload/expert_cache_counts.h"
#include "kernels/sampling/ops.h"
#include "kvcache/digest.h"
#include "kvcache/retention.h"
#include "models/pooler.h"

namespace tessera {

class BlockCopier;
class ImageEmbeddings;

// DRY's sequence breakers, as in SampleRow.
struct DryBreakers {
  static constexpr size_t kMaxTailTokens = 4096;
  static constexpr size_t most(size_t vocab) { return vocab / 2 + 1024; }

  std::vector<DryBreaker> heads;
  std::vector<Token> tails;
};

struct Sampling : SamplingParams {
  std::vector<std::pair<Token, float>> bias;
  std::shared_ptr<const DryBreakers> breakers;  // Optional.
};

// The tokens that penalties count when a sequence gets a slot.
struct KnownTokens {
  std::span<const Token> all;  // The prompt, then what it generated before a pre-emption.
  size_t prompt_length = 0;
};

// The tokens of a prompt that an image's embeddings replace, or those of one of its tiles.
struct PromptImage : ImageRange {
  Digest digest{};  // Of the image's file.
  std::shared_ptr<ImageEmbeddings> embeddings;
  int first_row = 0;  // In those.
};

// Consecutive tokens of the sequence in one slot.
struct StepSpan {
  int slot = 0;
  int position = 0;  // Of the first token, if no unverified draft is accepted.
  // Empty for one token that is still on the device: the last one sampled in this slot.
  std::span<const Token> tokens;
  // The block table, as far as the span could reach. Until the slot's next start(), the entries
  // that a span has reached must not change: the runner reads only the later ones.
  std::span<const int32_t> pages;
  // Known tokens to score: score[i] follows tokens[i]. It leaves out the last token if `sample`.
  std::span<const Token> score;
  bool sample = false;       // Choose the token that follows the span.
  bool keep_logits = false;  // Fill in StepResult::logits, which is slow.
  bool defer = false;  // With `sample`: keep the logits, and leave sampling to sample_deferred().
  std::span<const int32_t> window_pages;  // The same, with sliding-window layers.
  // As in BatchSpan, into state slots below Retention::checkpoint_slots. The last may also be at
  // the span's end, wherever that is.
  std::span<const StateCheckpoint> checkpoints;
  // Rows after a decoded token, which the runner fills with draft tokens. It accepts each draft
  // that equals the sample before it, up to the first that does not.
  int drafts = 0;
  // The sequence's drafts in steps not yet collected. The runner adds those it accepts to
  // `position`.
  int unverified = 0;
  // Decode for generated tokens, even when they are known and replayed after a pre-emption.
  Phase phase = Phase::kPrefill;
  // Of a prompt that is scored, whether or not this chunk has scores. It has no early exit, and its
  // logits are computed as prefill. Other spans' are computed as decode.
  bool scoring = false;
  // If not empty, the drafts come from this guess at the tokens after `position`, and not from the
  // drafter. It has `unverified` + `drafts` of them.
  std::span<const Token> guess;
  int draft_buffer = 0;          // With `defer` and drafts: where the drafts' logits wait.
  bool frequent_drafts = false;  // The drafter need consider only Drafting::frequent_tokens.
  // All those of its prompt, ascending. Any that the span overlaps must have been encoded.
  std::span<const PromptImage> images;
  bool pool = false;  // It ends a prompt of a model that embeds or ranks.

  int neural_drafts() const { return guess.empty() ? drafts : 0; }
};

// Deferred drafts need a row of logits each, so only a few sequences can have them at once.
inline constexpr int kDraftBuffers = 4;
inline constexpr int kMaxDeferredDrafts = 7;

constexpr int mask_words(int vocab) { return (vocab + 31) / 32; }

// A token to sample, under a mask, from the logits that a slot last deferred.
struct DeferredSample {
  int slot = 0;
  int position = 0;  // Of that token.
  // As in SampleRow. A further mask follows for each of the first drafts that are to be verified.
  std::span<const uint32_t> allowed;
  std::optional<int> draft_buffer;  // That of the span, if it had drafts.
};

// When a stage's device began and ended a step, in seconds on the steady clock.
struct StageTime {
  double began = 0;
  double ended = 0;
};

struct StepResult {
  // For each span in order: one entry for each scored token, one if it sampled, and one for each
  // accepted draft.
  std::vector<SampleResult> samples;
  std::vector<int> accepted;           // For each span whose drafts were verified: how many stood.
  std::vector<Token> deferred_drafts;  // Of each span that deferred its sampling, in order.
  double seconds = 0;         // From its launch, or the end of the step before, to its own end.
  TileCounts tiles;           // Summed over layers.
  std::vector<float> logits;  // [sample, vocab], if any span asked for them.
  // Likewise [draft, vocab], of the drafter: every span's first draft, then the second ones, and so
  // on.
  std::vector<float> draft_logits;
  std::vector<float> pooled;      // [span that pools, Pooler::size]
  std::vector<StageTime> stages;  // With RunnerOptions::time_stages.
};

// Where drafts come from, and what they are first thought to cost.
struct Drafting {
  bool lookup = false;
  bool neural = false;  // The runner has a drafter.
  int min_drafts = 0;   // This and the next are as in SpeculationOptions.
  float min_probability = 0;
  int frequent_tokens = 0;  // Likewise, or 0 if they would be most of the vocabulary.
  // As shares of a step of one token: a further row in it, and each of the drafter's steps.
  float row_cost = 0;
  float step_cost = 0;
  int block_drafts = 0;  // If one step of the drafter makes all of a span's drafts: up to so many.

  int steps_for(int drafts) const { return block_drafts > 0 ? std::min(drafts, 1) : drafts; }
};

struct RunnerLimits {
  int vocab = 0;
  int context = 0;  // Most tokens in one sequence: the model's limit or the KV cache's.
  int pages = 0;
  int slots = 0;
  int step_tokens = 0;  // Most tokens in one pass; at least `slots` and `chunk_alignment`.
  // Most prompt tokens in a step while a sequence waits for a token. It bounds inter-token latency.
  int busy_step_tokens = 0;
  // Most steps launched and not yet collected. As many may come from sample_deferred().
  int depth = 0;
  Retention retention;
  // Steps that can run at once, each on a device of its own, unless one reads the other's tokens.
  int concurrent_steps = 1;
  // Most drafts in a span. The window pool must hold `depth` times as many more tokens for each
  // slot.
  int max_drafts = 0;
  int chunk_alignment = kChunkAlignment;  // Prefill chunks start at its multiples, as pages do.
  bool prompts_reuse_replies = true;      // Whether a prompt may hit pages that decode wrote.
  Drafting drafting;
  Pooler pooler;
  int bidirectional_image_tokens = 0;  // If not 0, a span must hold all of a tile: up to so many.

  // Most rows in a decode pass of sampled tokens and their drafts.
  int verify_rows() const {
    constexpr int kDraftRows = 32;  // Each takes memory, and in wider passes few drafts pay.
    return std::min(slots + std::min(slots * max_drafts, kDraftRows), step_tokens);
  }
  // Most rows in any decode pass, which has some to spare for replayed tokens.
  int decode_rows() const {
    constexpr int kReplayRows = 16;
    return std::max(verify_rows(), std::min(slots + kReplayRows, step_tokens));
  }
};

// The state slot of the sequence in `slot`. The checkpoints' state slots come first.
inline int live_state_slot(const RunnerLimits& limits, int slot) {
  return limits.retention.checkpoint_slots + slot;
}

// One thread at a time uses a runner. No argument has to outlive its call.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual const RunnerLimits& limits() const = 0;
  // For the cache's tiers, or null. The first call must come while no step is in flight.
  virtual BlockCopier* copier() { return nullptr; }
  virtual ExpertCacheCounts expert_cache() const { return {}; }  // Any thread may ask.

  // Gives a slot to a sequence, from the next launch on.
  virtual void start(int slot, const Sampling& sampling, KnownTokens known) = 0;

  // Copies a checkpoint's state into a slot. Later steps may overwrite `checkpoint_slot`.
  virtual void restore(int slot, int checkpoint_slot) = 0;

  // At most one span for each slot: first those that decode, then those that prefill, then those
  // that are scoring. Each of these groups is one forward pass.
  virtual void launch(std::span<const StepSpan> spans) = 0;
  // Launches a step that only samples.
  virtual void sample_deferred(std::span<const DeferredSample> samples) = 0;

  // Of the oldest step in flight: whether it has ended, and its result, waiting if need be.
  virtual bool ready() const = 0;
  virtual StepResult collect() = 0;
};

}  // namespace tessera
