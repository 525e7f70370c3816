#include "text/grammar/regex.h"

#include <algorithm>
#include <utility>

#include "text/grammar/regex_parser.h"
#include "text/unicode.h"

namespace tessera::grammar {
namespace {

using Kind = Regex::Kind;
using Key = Automaton::Key;

// Thompson's construction of a search for a regex, and the subset construction over it.
class Search {
 public:
  Search(const Regex& regex, Budget& budget) : budget_(budget) {
    add({Kind::kSet, &everything_, {kFound}});
    start_ = add({Kind::kChoice});
    const int skip = add({Kind::kSet, &everything_, {start_}});
    const int attempt = build(regex, kFound);
    states_[start_].next = {skip, attempt};
  }

  Automaton determinise() {
    Key start = reach({start_}, /*at_begin=*/true, /*at_end=*/false);
    const bool matches_empty = reach({start_}, true, true) == Key{kFound};
    const Key kStart{-1};  // Apart from the others, as ^ holds only there.
    return Automaton::explore(kStart, budget_, [&](const Key& key, const Automaton::AddEdge& edge) {
      add_edges(key == kStart ? start : key, edge);
      return key == kStart ? matches_empty : reach(key, false, true) == Key{kFound};
    });
  }

 private:
  static constexpr int kFound = 0;  // Anything may follow.

  struct State {
    Kind kind;  // A set, a choice or an anchor.
    const CharSet* set = nullptr;
    std::vector<int> next;
  };

  int add(State state) {
    budget_.spend(2);
    states_.push_back(std::move(state));
    return static_cast<int>(states_.size()) - 1;
  }

  // The state that matches `regex` and then goes to `next`.
  int build(const Regex& regex, int next) {
    budget_.spend(1);
    switch (regex.kind) {
      case Kind::kSet:
      case Kind::kBegin:
      case Kind::kEnd: return add({regex.kind, &regex.set, {next}});
      case Kind::kSequence:
        for (size_t i = regex.parts.size(); i-- > 0;) next = build(regex.parts[i], next);
        return next;
      case Kind::kChoice: {
        State fork{Kind::kChoice};
        for (const Regex& part : regex.parts) fork.next.push_back(build(part, next));
        return add(std::move(fork));
      }
      case Kind::kRepeat: return build_repeat(regex, next);
      default: refuse("pattern", "may have look-ahead only directly after a leading ^");
    }
  }

  int build_repeat(const Regex& regex, int exit) {
    const Regex& body = regex.parts[0];
    int next = exit;
    if (regex.max == Regex::kForever) {
      next = add({Kind::kChoice});
      const int again = build(body, next);
      states_[next].next = {again, exit};
    } else {
      for (int i = regex.min; i < regex.max; ++i)
        next = add({Kind::kChoice, nullptr, {build(body, next), exit}});
    }
    for (int i = 0; i < regex.min; ++i) next = build(body, next);
    return next;
  }

  // The states that wait for a character or for the end, of those that `pending` leads to freely.
  Key reach(Key pending, bool at_begin, bool at_end) {
    visits_.resize(states_.size());
    ++visit_;
    Key waiting;
    while (!pending.empty()) {
      const int id = pending.back();
      pending.pop_back();
      if (id == kFound) return {kFound};
      if (std::exchange(visits_[id], visit_) == visit_) continue;
      budget_.spend(1);
      const State& state = states_[id];
      if (state.kind == Kind::kSet || (state.kind == Kind::kEnd && !at_end)) {
        waiting.push_back(id);
      } else if (state.kind != Kind::kBegin || at_begin) {
        pending.insert(pending.end(), state.next.begin(), state.next.end());
      }
    }
    std::sort(waiting.begin(), waiting.end());
    return waiting;
  }

  void add_edges(const Key& key, const Automaton::AddEdge& edge) {
    std::vector<char32_t> cuts;
    for (const int id : key)
      for (const Range range : states_[id].set->ranges())
        cuts.insert(cuts.end(), {range.first, range.last + 1});
    const size_t work = cuts.size();
    std::sort(cuts.begin(), cuts.end());
    cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
    budget_.spend(work * cuts.size() / 64);
    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      Key moved;
      for (const int id : key)
        if (states_[id].set->contains(cuts[i])) moved.push_back(states_[id].next[0]);
      edge({cuts[i], cuts[i + 1] - 1}, reach(std::move(moved), false, false));
    }
  }

  Budget& budget_;
  const CharSet everything_ = ~CharSet();
  std::vector<State> states_;
  int start_ = 0;
  std::vector<int> visits_;  // For each state, the last call of `reach` that saw it.
  int visit_ = 0;
};

Automaton search(const Regex& regex, Budget& budget) { return Search(regex, budget).determinise(); }

Regex literal(std::string_view text, Budget& budget) {
  budget.spend(text.size());
  Regex regex;
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    regex.parts.push_back({.kind = Kind::kSet, .set = {{code, code}}});
    text.remove_prefix(size);
  }
  return regex;
}

}  // namespace

Automaton matching(std::string_view pattern, Budget& budget) {
  Regex regex = parse_regex(pattern, budget);
  Automaton allowed = Automaton::anything();
  // Look-ahead from the very start is a second pattern for the same string.
  std::vector<Regex>& parts = regex.parts;
  if (regex.kind == Kind::kSequence && !parts.empty() && parts[0].kind == Kind::kBegin) {
    for (size_t i = 1; i < parts.size(); ++i) {
      const Kind kind = parts[i].kind;
      if (kind != Kind::kAhead && kind != Kind::kNotAhead) break;
      const Regex ahead = std::exchange(parts[i], {});
      const Automaton found = search({.parts = {parts[0], ahead.parts[0]}}, budget);
      allowed = kind == Kind::kAhead ? allowed.both(found, budget) : allowed.without(found, budget);
    }
  }
  return search(regex, budget).both(allowed, budget);
}

Automaton containing(std::string_view text, Budget& budget) {
  return search(literal(text, budget), budget);
}

Automaton exactly(const std::vector<std::string_view>& texts, Budget& budget) {
  Regex options{.kind = Kind::kChoice};
  for (const std::string_view text : texts) options.parts.push_back(literal(text, budget));
  return search({.parts = {{.kind = Kind::kBegin}, std::move(options), {.kind = Kind::kEnd}}},
                budget);
}

}  // namespace tessera::grammar
