// A grammar as a deterministic automaton over bytes, built only as far as it is explored.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "text/grammar/rules.h"
#include "text/grammar/stacks.h"
#include "text/tokenizer/flat_map.h"

namespace tessera::grammar {

class Recognizer {
 public:
  // A State and a Stacks::Id last until `forget`. Every state but kDead can be completed.
  using State = int32_t;
  static constexpr State kDead = 0;

  // The viability of the rules must be settled.
  explicit Recognizer(Rules rules) : rules_(std::move(rules)) { forget({}); }

  Stacks::Id start(RuleId rule) { return stacks_.push({rule, 0, Stacks::kNone}); }
  State state_of(Stacks::Id position);
  Stacks::Id position_of(State state) const { return positions_[state]; }

  State next(State state, uint8_t byte) {
    const State known = table_[state * kBytes + byte];
    return known != kUnknown ? known : work_out(state, byte);
  }
  State next_by_control(State state, Token token);
  std::vector<Token> expected_controls(State state) const;
  bool may_end(State state) const;
  // The byte, or the control token, that is all that may come next.
  std::optional<uint8_t> only_byte(State state) const;
  std::optional<Token> only_control(State state) const;

  size_t size() const { return positions_.size(); }
  // Frees all but these positions, which get new ids.
  void forget(std::span<Stacks::Id* const> positions);

 private:
  static constexpr State kUnknown = -1;
  static constexpr size_t kBytes = 256;

  std::span<const Stacks::Top> tops(State state) const { return stacks_.tops(positions_[state]); }
  State work_out(State state, uint8_t byte);

  Rules rules_;
  Stacks stacks_;
  FlatMap<Stacks::Id, State> states_;
  std::vector<Stacks::Id> positions_;  // By state, unfolded.
  std::vector<State> table_;           // [state, byte]
};

}  // namespace tessera::grammar
