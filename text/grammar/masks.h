// The tokens that a grammar allows at each position. One request's matchers share it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "text/grammar/recognizer.h"
#include "text/grammar/token_index.h"

namespace tessera::grammar {

// Any thread may call it.
class Masks {
 public:
  // `root` is viable, and finishes with Rules::kEnd.
  Masks(std::shared_ptr<const TokenIndex> tokens, Rules rules, RuleId root);

  Stacks::Id start() const { return start_; }
  // Stacks::kNone if the token is not allowed.
  Stacks::Id after(Stacks::Id position, Token token);
  void write(Stacks::Id position, std::span<uint32_t> mask);

 private:
  using State = Recognizer::State;

  // What becomes of a state after one character of a slice.
  struct Step {
    bool all_allowed = true;
    std::vector<State> targets;
  };

  Mask compute(State state);
  void walk(const std::vector<TrieNode>& trie, State state, Mask& mask);
  std::optional<int> room_for(const Slice& slice, State state);
  const Step& step_by(const Slice& slice, State state);
  void follow(State state, std::span<const Range> bytes, Step& step);

  std::mutex mutex_;
  std::shared_ptr<const TokenIndex> tokens_;
  Recognizer recognizer_;
  Stacks::Id start_;
  std::unordered_map<State, Mask> masks_;
  std::map<std::pair<const Slice*, State>, Step> steps_;
};

}  // namespace tessera::grammar
