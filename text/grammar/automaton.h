// Sets of strings as deterministic automata over characters. Unlike grammars they can be
// intersected, which is how a pattern, a format and a length all come to hold at once.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "text/grammar/budget.h"
#include "text/grammar/char_set.h"

namespace tessera::grammar {

class Automaton {
 public:
  struct Edge {
    Range on;
    int target;
  };
  struct State {
    std::vector<Edge> edges;  // In order, and without overlaps.
    bool accepts = false;
  };

  // Builds an automaton from its transition function. A Key is whatever identifies a state.
  // `describe` calls `edge` for each way out of one, in order, and returns whether it accepts.
  using Key = std::vector<int>;
  using AddEdge = std::function<void(Range on, const Key& target)>;
  using Describe = std::function<bool(const Key& state, const AddEdge& edge)>;
  static Automaton explore(const Key& start, Budget& budget, const Describe& describe);

  static Automaton anything();
  static Automaton nothing() { return {}; }
  static Automaton at_least(int characters, Budget& budget);

  Automaton both(const Automaton& other, Budget& budget) const;
  Automaton either(const Automaton& other, Budget& budget) const;
  Automaton without(const Automaton& other, Budget& budget) const;

  // The first is the start. Unless the set is empty, each leads to one that accepts.
  const std::vector<State>& states() const { return states_; }
  bool empty() const { return !states_[0].accepts && states_[0].edges.empty(); }
  bool matches(std::string_view text) const;

 private:
  Automaton() = default;

  Automaton combine(const Automaton& other, bool (*keep)(bool, bool), Budget& budget) const;
  void drop_dead_ends();

  std::vector<State> states_{1};
};

}  // namespace tessera::grammar
