#include "text/grammar/recognizer.h"

#include <algorithm>

namespace tessera::grammar {

using Top = Stacks::Top;

void Recognizer::forget(std::span<Stacks::Id* const> positions) {
  stacks_.keep_only(positions);
  states_ = {};
  states_.assign(Stacks::kNone, kDead);
  positions_ = {Stacks::kNone};
  table_.assign(kBytes, kDead);
}

Recognizer::State Recognizer::state_of(Stacks::Id position) {
  if (const State* known = states_.find(position)) return *known;
  const Stacks::Id unfolded = stacks_.unfold(position, rules_);
  const State* const same = states_.find(unfolded);
  const State state = same != nullptr ? *same : static_cast<State>(positions_.size());
  if (same == nullptr) {
    positions_.push_back(unfolded);
    table_.resize(table_.size() + kBytes, kUnknown);
    states_.assign(unfolded, state);
  }
  states_.assign(position, state);
  return state;
}

// Also fills in every other byte that the same terminals match.
Recognizer::State Recognizer::work_out(State state, uint8_t byte) {
  ByteSet alike = ~ByteSet();
  std::vector<Top> matched;
  for (const Top& top : tops(state)) {
    if (rules_[top.rule].kind != Rule::Kind::kBytes) continue;
    const ByteSet& set = rules_.bytes_of(top.rule);
    alike &= set[byte] ? set : ~set;
    if (set[byte]) matched.push_back(top);
  }
  const State target = state_of(stacks_.pop(matched));
  State* const row = &table_[state * kBytes];
  row[byte] = target;
  if (alike.count() > 1)
    for (size_t other = 0; other < kBytes; ++other)
      if (alike[other]) row[other] = target;
  return target;
}

Recognizer::State Recognizer::next_by_control(State state, Token token) {
  std::vector<Top> matched;
  for (const Top& top : tops(state))
    if (const Rule& rule = rules_[top.rule];
        rule.kind == Rule::Kind::kControl && rule.value == token)
      matched.push_back(top);
  return state_of(stacks_.pop(matched));
}

std::vector<Token> Recognizer::expected_controls(State state) const {
  std::vector<Token> tokens;
  for (const Top& top : tops(state))
    if (const Rule& rule = rules_[top.rule]; rule.kind == Rule::Kind::kControl)
      tokens.push_back(rule.value);
  return tokens;
}

std::optional<uint8_t> Recognizer::only_byte(State state) const {
  ByteSet bytes;
  for (const Top& top : tops(state)) {
    if (rules_[top.rule].kind != Rule::Kind::kBytes) return std::nullopt;
    bytes |= rules_.bytes_of(top.rule);
    if (bytes.count() > 1) return std::nullopt;
  }
  for (size_t byte = 0; byte < kBytes; ++byte)
    if (bytes[byte]) return byte;
  return std::nullopt;
}

std::optional<Token> Recognizer::only_control(State state) const {
  std::optional<Token> token;
  for (const Top& top : tops(state)) {
    const Rule& rule = rules_[top.rule];
    if (rule.kind != Rule::Kind::kControl || (token && *token != rule.value)) return std::nullopt;
    token = rule.value;
  }
  return token;
}

bool Recognizer::may_end(State state) const {
  return std::ranges::count(tops(state), Rules::kEnd, &Top::rule) > 0;
}

}  // namespace tessera::grammar
