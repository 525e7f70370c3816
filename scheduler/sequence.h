// One choice of a request, from its arrival until its last step retires.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvcache/kv_cache.h"
#include "scheduler/channel.h"
#include "scheduler/constraints/grammar_matcher.h"
#include "scheduler/image_feed.h"
#include "scheduler/request.h"
#include "scheduler/speculation/speculator.h"

namespace tessera {

// A prompt, then what has been generated. A request may have thousands of choices that wait, so
// the prompt is only borrowed until the first token is added.
class TokenHistory {
 public:
  TokenHistory() = default;
  explicit TokenHistory(std::span<const Token> prompt) : prompt_(prompt) {}

  size_t size() const { return own_.empty() ? prompt_.size() : own_.size(); }
  const Token* begin() const { return own_.empty() ? prompt_.data() : own_.data(); }
  const Token* end() const { return begin() + size(); }

  void push_back(Token token) {
    if (own_.empty()) own_.assign(prompt_.begin(), prompt_.end());
    own_.push_back(token);
  }

 private:
  std::span<const Token> prompt_;
  std::vector<Token> own_;
};

// Priority, fixed when it is first queued: the lower rank goes first.
struct Rank {
  int64_t due = 0;  // Tokens launched before that, plus its uncached prompt tokens.
  int64_t serial = -1;
  auto operator<=>(const Rank&) const = default;
};

// A span whose logits have yet to be sampled.
struct Deferral {
  enum class Drafts : uint8_t { kOnDevice, kArrived, kMatched };

  int drafts = 0;
  int proposed = 0;  // By the drafter.
  int buffer = 0;    // See StepSpan::draft_buffer.
  // The drafts come with the span's step, and then go to the grammar matcher.
  Drafts stage = Drafts::kMatched;
  std::vector<Token> tokens;

  void arrive(std::span<const Token> first) {
    tokens.assign(first.begin(), first.begin() + drafts);
    stage = Drafts::kArrived;
  }
};

struct Sequence {
  static constexpr int kNoSlot = -1;

  // The request.
  std::shared_ptr<const Request> request;
  std::shared_ptr<Channel> channel;
  int choice = 0;
  int prompt_length = 0;
  int max_tokens = 0;  // Cut to fit the context.
  bool cached = true;  // False: its pages neither come from the prefix cache nor enter it.
  std::vector<ImageKey> image_keys;
  Rank rank;

  // The results so far.
  TokenHistory tokens;
  std::shared_ptr<std::vector<SampleResult>> scores;  // Of the prompt; its choices share them.
  MatcherPtr matcher;                                 // If it has a constraint.
  bool ended = false;
  DraftState drafts;

  // Its progress on the device.
  int slot = kNoSlot;
  BlockTable table;
  ImageFeed images;
  int committed = 0;   // Tokens found in the cache or launched, drafts only once accepted.
  int unverified = 0;  // Drafts in flight.
  int steps_in_flight = 0;
  int samples_in_flight = 0;
  bool decoding = false;             // It has launched its last known token in this slot.
  std::optional<Deferral> deferred;  // Its last span.
  int passed_over = 0;
  int64_t last_step = -1;  // The number of the last forward pass that it was in.

  Match matched;  // While queued: its match in the cache at the last lookup.
  Prefetch prefetch;
  // It stays queued until `leader`, which is prefilling their shared prefix, reaches
  // `leader_position`.
  std::weak_ptr<Sequence> leader;
  int leader_position = 0;
  int awaited_position = 0;   // While running: its followers' nearest leader_position.
  std::vector<int> branches;  // Positions at which other prompts diverge from it.

  // For its Outcome.
  int cached_tokens = 0;
  int drafted_tokens = 0;
  int accepted_tokens = 0;
  Clock::time_point submitted;
  std::optional<Clock::time_point> admitted, first_token;  // Or its pooled result.

  int known() const { return static_cast<int>(tokens.size()); }
  int generated() const { return known() - prompt_length; }
  // Tokens that it passes to the model if no stop token comes. The last one generated is not one.
  int final_length() const { return prompt_length + (max_tokens > 0 ? max_tokens - 1 : 0); }
  // Its length if every draft is accepted. Pages are reserved for this length; the prefix tree,
  // the window and checkpoints follow the committed one.
  int scheduled() const { return committed + unverified; }
  Phase phase() const { return committed < prompt_length ? Phase::kPrefill : Phase::kDecode; }
  Provenance provenance() const { return {request->cache_salt, prompt_length, image_keys}; }
  // Tokens of that phase that it could launch now, and drafts that could follow a decoded one.
  int unscheduled(const Retention& retention) const;
  int draft_capacity(const Retention& retention) const;
  bool scoring() const { return scores && std::ssize(*scores) < prompt_length - 1; }
  // Whether its next span, with so many rows after the first, may have to wait for a mask.
  bool needs_mask(int more_rows) const;
  bool matcher_is_current() const { return samples_in_flight == 0 && matcher->ready(); }
  bool has_masks() const {
    return deferred && deferred->stage == Deferral::Drafts::kMatched && matcher_is_current();
  }
  // Whether only the grammar matcher keeps its deferred span from being sampled.
  bool awaits_masks() const {
    return deferred && deferred->stage != Deferral::Drafts::kOnDevice && !has_masks();
  }
  // The leading tokens that may come from the prefix cache: those whose logits are not needed.
  std::span<const Token> reusable() const;

  Sampling sampling() const;
  Update next_update();  // For a result that has just come. The first tells how the choice began.
  Outcome outcome(Finish finish) const;

 private:
  int draft_horizon(const Retention& retention) const;
};

using SequencePtr = std::shared_ptr<Sequence>;

// A request's choices, with a new Channel. Throws std::invalid_argument as Engine::submit() says.
std::vector<SequencePtr> make_sequences(Request request, const RunnerLimits& limits,
                                        CancelSignal signal);

}  // namespace tessera
