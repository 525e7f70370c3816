#include "text/grammar/masks.h"

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

namespace tessera::grammar {
namespace {

// Each cache is dropped at about 8 MB.
constexpr size_t kMaxStates = 8192;
constexpr size_t kMaxMasks = 256;

constexpr size_t kWidestSearch = 64;  // In states. Beyond it, trying each token is quicker.

void sort_unique(std::vector<Recognizer::State>& states) {
  std::sort(states.begin(), states.end());
  states.erase(std::unique(states.begin(), states.end()), states.end());
}

}  // namespace

Masks::Masks(std::shared_ptr<const TokenIndex> tokens, Rules rules)
    : tokens_(std::move(tokens)), recognizer_(std::move(rules)) {}

Masks::Position Masks::hold(Stacks::Id id) {
  if (id == Stacks::kNone) return nullptr;
  auto position = std::make_shared<Stacks::Id>(id);
  if (held_.size() == held_.capacity())  // Each draft token leaves one behind.
    std::erase_if(held_, [](const auto& held) { return held.expired(); });
  held_.push_back(position);
  return position;
}

void Masks::drop_caches() {
  std::vector<std::shared_ptr<Stacks::Id>> positions;
  std::vector<Stacks::Id*> ids;
  for (const auto& held : held_)
    if (auto position = held.lock())
      ids.push_back(positions.emplace_back(std::move(position)).get());
  held_.assign(positions.begin(), positions.end());
  recognizer_.forget(ids);
  steps_.clear();
  masks_.clear();
}

Masks::Position Masks::start(RuleId root) {
  const std::scoped_lock lock(mutex_);
  return hold(recognizer_.start(root));
}

Masks::Position Masks::after(const Position& position, Token token) {
  const std::scoped_lock lock(mutex_);
  State state = recognizer_.state_of(*position);
  if (tokens_->tokenizer().ends_generation(token))
    return recognizer_.may_end(state) ? hold(recognizer_.start(Rules::kEnd)) : nullptr;
  if (!tokens_->is_text(token))
    return hold(recognizer_.position_of(recognizer_.next_by_control(state, token)));
  for (const uint8_t byte : tokens_->tokenizer().bytes(token))
    state = recognizer_.next(state, byte);
  return hold(recognizer_.position_of(state));
}

void Masks::write(const Position& position, std::span<uint32_t> mask) {
  const std::scoped_lock lock(mutex_);
  if (recognizer_.size() > kMaxStates) drop_caches();
  if (masks_.size() > kMaxMasks) masks_.clear();
  const State state = recognizer_.state_of(*position);
  Mask& known = masks_[state];
  if (known.empty()) known = compute(state);
  const size_t words = std::min(known.size(), mask.size());
  std::fill(std::copy_n(known.begin(), words, mask.begin()), mask.end(), 0);
}

std::vector<Token> Masks::forced(const Position& position, size_t most) {
  constexpr size_t kAmpleTokenBytes = 16;
  const std::scoped_lock lock(mutex_);
  std::vector<Token> tokens;
  for (State state = recognizer_.state_of(*position); tokens.size() < most;) {
    std::string text;
    while (const std::optional<uint8_t> byte = recognizer_.only_byte(state)) {
      if (text.size() > (most - tokens.size()) * kAmpleTokenBytes) break;
      text += static_cast<char>(*byte);
      state = recognizer_.next(state, *byte);
    }
    const std::optional<Token> control = recognizer_.only_control(state);
    if (!tokens_->spell(text, tokens) || !control) break;
    tokens.push_back(*control);
    state = recognizer_.next_by_control(state, *control);
  }
  tokens.resize(std::min(tokens.size(), most));
  return tokens;
}

Mask Masks::compute(State state) {
  Mask mask(tokens_->mask_words());
  for (const Slice& slice : tokens_->slices()) {
    const std::optional<int> room = room_for(slice, state);
    if (!room) {
      walk(slice.trie, state, mask);
    } else if (*room > 0) {
      std::ranges::transform(mask, slice.up_to[*room], mask.begin(), std::bit_or());
    }
  }
  walk(tokens_->others(), state, mask);
  for (const Token token : recognizer_.expected_controls(state)) set_bit(mask, token);
  if (recognizer_.may_end(state))
    for (const Token token : tokens_->tokenizer().end_tokens()) set_bit(mask, token);
  return mask;
}

void Masks::walk(const std::vector<TrieNode>& trie, State state, Mask& mask) {
  std::vector<State> path(tokens_->longest_token() + 1, state);
  for (size_t i = 0, size = trie.size(); i < size;) {
    const TrieNode node = trie[i];
    const State next = recognizer_.next(path[node.depth], node.byte);
    if (next == Recognizer::kDead) {
      i = node.after;
      continue;
    }
    path[node.depth + 1] = next;
    // Without a branch, which would be unpredictable.
    const auto token = static_cast<uint32_t>(std::max(node.token, 0));
    mask[token / 32] |= uint32_t{node.token != TrieNode::kNoToken} << token % 32;
    ++i;
  }
}

// The length up to which every token of the slice is allowed, if no longer one is.
std::optional<int> Masks::room_for(const Slice& slice, State state) {
  std::vector<State> level{state};
  for (int length = 0; length < Slice::kLongest; ++length) {
    std::vector<State> next;
    bool all_allowed = true;
    for (const State from : level) {
      const Step& step = step_by(slice, from);
      all_allowed &= step.all_allowed;
      next.insert(next.end(), step.targets.begin(), step.targets.end());
    }
    if (next.empty()) return length;
    sort_unique(next);
    if (!all_allowed || next.size() > kWidestSearch) return std::nullopt;
    if (next == level) break;
    level = std::move(next);
  }
  return Slice::kLongest;
}

const Masks::Step& Masks::step_by(const Slice& slice, State state) {
  const auto [entry, is_new] = steps_.try_emplace({&slice, state});
  Step& step = entry->second;
  if (is_new) {
    for (const Digits& bytes : slice.characters) follow(state, bytes, step);
    sort_unique(step.targets);
  }
  return step;
}

void Masks::follow(State state, std::span<const Range> bytes, Step& step) {
  if (bytes.empty()) return step.targets.push_back(state);
  State previous = Recognizer::kDead;
  for (char32_t byte = bytes[0].first; byte <= bytes[0].last; ++byte) {
    if (!tokens_->alphabet()[byte]) continue;
    const State next = recognizer_.next(state, byte);
    if (next == Recognizer::kDead) {
      step.all_allowed = false;
    } else if (std::exchange(previous, next) != next) {
      follow(next, bytes.subspan(1), step);
    }
  }
}

}  // namespace tessera::grammar
