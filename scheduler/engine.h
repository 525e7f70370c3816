// Runs requests on a model, on a thread of its own. Every method here is thread-safe.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "kvcache/tiers/options.h"
#include "runtime/runner.h"
#include "scheduler/request.h"

namespace tessera {

class Channel;

// The caller's end of a request. Destroying it cancels the request. It may outlive its engine.
class Stream {
 public:
  explicit Stream(std::shared_ptr<Channel> channel);
  Stream(Stream&&) noexcept = default;
  Stream& operator=(Stream&&) = delete;
  ~Stream();

  // Takes all that has arrived, in order. Empty after `timeout`, and at once if done().
  std::vector<Update> wait(std::chrono::milliseconds timeout);
  bool done() const;  // wait() has returned every choice's Outcome.

  // No step is launched for a cancelled choice. It still gets an Outcome, and tokens that were
  // already on their way may come before that. Cancelling an ended choice does nothing.
  void cancel(int choice);
  void cancel();

 private:
  std::shared_ptr<Channel> channel_;
};

// A running choice.
struct SlotStats {
  int slot = 0;
  bool decoding = false;
  int prompt_tokens = 0;
  int position = 0;  // Tokens launched or found in the cache.
  int generated_tokens = 0;
};

struct EngineStats {
  // Totals.
  int64_t steps = 0;
  int64_t prompt_tokens = 0;     // Prefilled, or computed again after a pre-emption.
  int64_t cached_tokens = 0;     // Prompt tokens taken from the prefix cache.
  int64_t loaded_tokens = 0;     // Those of them that needed a tier.
  int64_t unresumed_tokens = 0;  // They matched the cache, but no checkpoint lay after them.
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  TileCounts tiles;
  // Draft tokens that were verified, and accepted, by their place in a span.
  std::array<int64_t, kMaxDrafts> drafted{}, accepted{};

  // Gauges. `running` and `queued` count choices.
  int running = 0;
  int queued = 0;
  int pages_used = 0;    // By running choices.
  int pages_cached = 0;  // Kept only by the prefix cache. The rest of limits().pages is free.
  std::vector<SlotStats> slots;  // Those in use.
  int busy_step_tokens = 0;      // As the clock has set it.

  TierStats tiers;
  ExpertCacheCounts experts;
};

// The engine is draining, stopped or has failed.
class EngineUnavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Engine {
 public:
  // Nobody else may use the runner while the engine lives. Throws if a tier cannot be opened.
  explicit Engine(Runner& runner, const TierOptions& tiers = {});
  ~Engine();  // Calls stop().

  const RunnerLimits& limits() const;

  // Throws EngineUnavailable, or std::invalid_argument unless each prompt has tokens, all in the
  // vocabulary, and fits limits().context with one more (or just fits, if max_tokens is 0).
  Stream submit(Request request);

  EngineStats stats() const;  // Includes every Update that a Stream has returned.
  // Empty while healthy. A device's failure ends all requests with kError, and is permanent.
  std::string failure() const;

  // Waits until no request is left, then moves the prefix cache to the tiers, as far as they have
  // room. Until the next submit(), the devices are idle and their KV cache holds nothing.
  void swap_out();

  // Refuses new requests from now on. True if all others have ended within `timeout`.
  bool drain(std::chrono::milliseconds timeout);
  // Refuses new requests, cancels all others and waits for the steps in flight and the disk.
  void stop();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace tessera
