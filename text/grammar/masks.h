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
  // Masks renumbers the positions that are still held whenever it drops its caches.
  using Position = std::shared_ptr<const Stacks::Id>;

  Masks(std::shared_ptr<const TokenIndex> tokens, Rules rules);

  // `root` is viable, and finishes with Rules::kEnd.
  Position start(RuleId root);
  // Null if the token is not allowed.
  Position after(const Position& position, Token token);
  void write(const Position& position, std::span<uint32_t> mask);
  std::vector<Token> forced(const Position& position, size_t most);  // See Matcher.

 private:
  using State = Recognizer::State;

  // What becomes of a state after one character of a slice.
  struct Step {
    bool all_allowed = true;
    std::vector<State> targets;
  };

  Position hold(Stacks::Id id);
  void drop_caches();
  Mask compute(State state);
  void walk(const std::vector<TrieNode>& trie, State state, Mask& mask);
  std::optional<int> room_for(const Slice& slice, State state);
  const Step& step_by(const Slice& slice, State state);
  void follow(State state, std::span<const Range> bytes, Step& step);

  std::mutex mutex_;
  std::shared_ptr<const TokenIndex> tokens_;
  Recognizer recognizer_;
  std::vector<std::weak_ptr<Stacks::Id>> held_;
  std::unordered_map<State, Mask> masks_;
  std::map<std::pair<const Slice*, State>, Step> steps_;
};

}  // namespace tessera::grammar
