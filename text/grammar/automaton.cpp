#include "text/grammar/automaton.h"

#include <algorithm>
#include <map>
#include <utility>

#include "text/unicode.h"

namespace tessera::grammar {
namespace {

constexpr int kDead = -1;

// Where `code` leads, and the last character that is sure to lead there too.
std::pair<int, char32_t> follow(const Automaton& automaton, int state, char32_t code) {
  if (state == kDead) return {kDead, kLastCharacter};
  const auto& edges = automaton.states()[state].edges;
  const auto edge = std::partition_point(
      edges.begin(), edges.end(), [code](const Automaton::Edge& e) { return e.on.last < code; });
  if (edge == edges.end()) return {kDead, kLastCharacter};
  if (code < edge->on.first) return {kDead, edge->on.first - 1};
  return {edge->target, edge->on.last};
}

bool accepts(const Automaton& automaton, int state) {
  return state != kDead && automaton.states()[state].accepts;
}

}  // namespace

Automaton Automaton::explore(const Key& start, Budget& budget, const Describe& describe) {
  std::map<Key, int> numbers{{start, 0}};
  std::vector<const Key*> keys{&numbers.begin()->first};
  std::vector<Edge> edges;
  const AddEdge add = [&](Range on, const Key& target) {
    budget.spend(1 + target.size() / 4);
    const auto [entry, is_new] = numbers.try_emplace(target, static_cast<int>(keys.size()));
    if (is_new) keys.push_back(&entry->first);
    if (!edges.empty() && edges.back().target == entry->second &&
        edges.back().on.last + 1 == on.first) {
      edges.back().on.last = on.last;
    } else {
      edges.push_back({on, entry->second});
    }
  };
  Automaton result;
  result.states_.clear();
  while (result.states_.size() < keys.size()) {
    budget.spend(4);
    const bool accepting = describe(*keys[result.states_.size()], add);
    result.states_.push_back({std::exchange(edges, {}), accepting});
  }
  result.drop_dead_ends();
  return result;
}

void Automaton::drop_dead_ends() {
  std::vector<std::vector<int>> sources(states_.size());
  std::vector<int> pending;
  for (int state = 0; state < std::ssize(states_); ++state) {
    for (const Edge& edge : states_[state].edges) sources[edge.target].push_back(state);
    if (states_[state].accepts) pending.push_back(state);
  }
  std::vector<bool> alive(states_.size());
  while (!pending.empty()) {
    const int state = pending.back();
    pending.pop_back();
    if (alive[state]) continue;
    alive[state] = true;
    pending.insert(pending.end(), sources[state].begin(), sources[state].end());
  }

  std::vector<int> numbers(states_.size(), kDead);
  std::vector<State> kept;
  for (size_t state = 0; state < states_.size(); ++state) {
    if (state != 0 && !alive[state]) continue;
    numbers[state] = static_cast<int>(kept.size());
    kept.push_back(std::move(states_[state]));
  }
  for (State& state : kept) {
    std::erase_if(state.edges, [&](const Edge& edge) { return !alive[edge.target]; });
    for (Edge& edge : state.edges) edge.target = numbers[edge.target];
  }
  states_ = std::move(kept);
}

Automaton Automaton::anything() {
  Automaton result;
  result.states_[0] = {{{{0, kLastCharacter}, 0}}, true};
  return result;
}

Automaton Automaton::at_least(int characters, Budget& budget) {
  return explore({characters}, budget, [](const Key& missing, const AddEdge& edge) {
    edge({0, kLastCharacter}, {std::max(missing[0] - 1, 0)});
    return missing[0] == 0;
  });
}

Automaton Automaton::both(const Automaton& other, Budget& budget) const {
  return combine(other, [](bool mine, bool theirs) { return mine && theirs; }, budget);
}

Automaton Automaton::either(const Automaton& other, Budget& budget) const {
  return combine(other, [](bool mine, bool theirs) { return mine || theirs; }, budget);
}

Automaton Automaton::without(const Automaton& other, Budget& budget) const {
  return combine(other, [](bool mine, bool theirs) { return mine && !theirs; }, budget);
}

// Runs the two side by side, for as long as the outcome could still be one to keep.
Automaton Automaton::combine(const Automaton& other, bool (*keep)(bool, bool),
                             Budget& budget) const {
  return explore({0, 0}, budget, [&](const Key& state, const AddEdge& edge) {
    for (char32_t code = 0; code <= kLastCharacter;) {
      const auto [mine, my_last] = follow(*this, state[0], code);
      const auto [theirs, their_last] = follow(other, state[1], code);
      const char32_t last = std::min(my_last, their_last);
      if (keep(mine != kDead, theirs != kDead) || keep(mine != kDead, false))
        edge({code, last}, {mine, theirs});
      code = last + 1;
    }
    return keep(accepts(*this, state[0]), accepts(other, state[1]));
  });
}

bool Automaton::matches(std::string_view text) const {
  int state = 0;
  while (!text.empty()) {
    const Character character = first_character(text);
    state = follow(*this, state, character.code).first;
    text.remove_prefix(character.size);
  }
  return accepts(*this, state);
}

}  // namespace tessera::grammar
