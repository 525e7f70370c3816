// Runs sequences of known length straight on a Runner, with as many steps in flight as it takes.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kvcache/window_pool.h"
#include "models/runner.h"

namespace tessera::cli {

using Timeline = std::vector<std::vector<StageTime>>;  // [step][stage]

class Driver {
 public:
  // The pool that `sequences` of `length` tokens need.
  static int pool_tokens(int sequences, int length);

  // Gives each sequence a slot, and pages of its own. Sampling is greedy.
  Driver(Runner& runner, int sequences, int length, int step_tokens);

  // From now on, `sink` sees the logits of each scored token, in order, as its step ends.
  using LogitsSink = std::function<void(std::span<const float>)>;
  void send_logits_to(LogitsSink sink);

  // These launch steps, and return before the last have ended. A sequence's spans follow one
  // another, from position 0 or from a rewind().

  void prefill(int sequence, int position, std::span<const Token> tokens, bool sample);
  // Scores each of `tokens` but the first, which is at `position`.
  void score(int sequence, int position, std::span<const Token> tokens);
  // Feeds `first` to every sequence, then what each one samples, `steps` times in all. The
  // sequences are grouped as the planner would group them.
  void decode(int position, Token first, int steps);

  // Reads a sequence's first tokens, and saves its window and state there. Unless there are no
  // tokens, that takes one of RunnerOptions::least_saves.
  void prefill_and_save(int sequence, std::span<const Token> tokens);
  void rewind();  // Takes every sequence back to its save.

  // Waits for every step, and gives their results in order. Throws if a logit was not finite.
  std::vector<SampleResult> finish();
  // The steps since rewind(), from the start of the first, if the runner times its stages.
  Timeline timeline() const;

 private:
  struct Track {
    Window live, saved;
    int saved_position = 0;
  };

  bool has_state() const { return runner_.limits().retention.saved_states > 0; }
  // `saves` go with the last span.
  void feed(int sequence, int position, std::span<const Token> tokens, bool sample,
            std::span<const StateSave> saves);
  StepSpan span_at(int sequence, int position, std::span<const Token> tokens);
  void launch(std::span<const StepSpan> spans);
  void collect();

  Runner& runner_;
  int sequences_;
  size_t step_tokens_;
  std::vector<int32_t> pages_;  // An equal share for each sequence.
  WindowPool windows_;
  std::vector<Track> tracks_;
  LogitsSink logits_sink_;
  int in_flight_ = 0;
  std::vector<SampleResult> results_;
  Timeline timeline_;
};

}  // namespace tessera::cli
