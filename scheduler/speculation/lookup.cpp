#include "scheduler/speculation/lookup.h"

#include <algorithm>
#include <bit>

#include "kernels/sampling/scores.h"

namespace tessera {
namespace {

constexpr int kHashedTokens = 3;
constexpr int kLongMatch = 32;  // No longer one is looked for.
constexpr int kMaxCandidates = 16;
constexpr int kPredictionLength = 8;  // A prediction is trusted like a match of this length.

// The shortest match of each class, and how often such a match goes on before a text shows more.
constexpr std::array kClassLengths = {0, 1, 2, 3, 4, 6, 8, 16, kLongMatch};
constexpr std::array kClassPriors = {0.05F, 0.2F, 0.3F, 0.4F, 0.55F, 0.7F, 0.8F, 0.9F, 0.96F};

size_t length_class(int length) {
  return std::ranges::upper_bound(kClassLengths, length) - kClassLengths.begin() - 1;
}

}  // namespace

Lookup::Lookup(std::span<const Token> prediction, std::span<const Token> prompt)
    : text_(prediction.begin(), prediction.end()) {
  static_assert(kClassLengths.size() == kLengthClasses && kClassPriors.size() == kLengthClasses);
  text_.push_back(kSeparator);
  text_.insert(text_.end(), prompt.begin(), prompt.end());
  if (prediction.empty()) {
    find_longer_match();
  } else {
    source_ = 0;
    length_ = kPredictionLength;
  }
}

// After a miss the source keeps its step, in case one token was only replaced by another.
void Lookup::add(Token token) {
  if (source_ >= 0) {
    const bool hit = text_[source_] == token;
    rates_[length_class(length_)].add(hit);
    length_ = hit ? length_ + 1 : 0;
    ++source_;
  }
  text_.push_back(token);
  if (source_ >= 0 && text_[source_] == kSeparator) {
    source_ = -1;
    length_ = 0;
  }
  if (length_ < kLongMatch) find_longer_match();
}

// A continuation that reaches the text's end repeats itself.
std::vector<Token> Lookup::continuation(int most) const {
  std::vector<Token> tokens;
  const auto period = std::ssize(text_) - source_;
  for (int i = 0; source_ >= 0 && i < most && text_[source_ + i % period] != kSeparator; ++i)
    tokens.push_back(text_[source_ + i % period]);
  return tokens;
}

float Lookup::chance(int index) const { return chance_at(length_ + index); }

float Lookup::chance_at(int length) const {
  const size_t own = length_class(length);
  return rates_[own].estimate(kClassPriors[own]);
}

size_t Lookup::bucket(int end) const {
  uint64_t hash = 0;
  for (const Token token : std::span(text_).first(end).last(kHashedTokens))
    hash = hash * 0x100000001b3 + static_cast<uint32_t>(token);
  return mix_bits(hash) & (latest_.size() - 1);
}

void Lookup::index_through(int end) {
  if (latest_.size() < text_.size()) {
    latest_.assign(std::bit_ceil(2 * text_.size()), 0);
    earlier_.assign(kHashedTokens, 0);
  }
  for (auto position = static_cast<int>(earlier_.size()); position <= end; ++position) {
    int32_t& latest = latest_[bucket(position)];
    earlier_.push_back(latest);
    latest = position;
  }
}

int Lookup::common_suffix(int end) const {
  const auto earlier = text_.rend() - end;
  const auto stop = earlier + std::min(end, kLongMatch);
  return static_cast<int>(std::mismatch(earlier, stop, text_.rbegin()).first - earlier);
}

// Of matches that tie, the present one stays, and otherwise the latest wins.
void Lookup::find_longer_match() {
  const auto size = static_cast<int>(text_.size());
  if (size <= kHashedTokens) return;
  index_through(size - 1);
  int candidate = latest_[bucket(size)];
  for (int i = 0; i < kMaxCandidates && candidate > 0; ++i, candidate = earlier_[candidate]) {
    const int length = common_suffix(candidate);
    if (length < kHashedTokens || length <= length_ || text_[candidate] == kSeparator) continue;
    source_ = candidate;
    length_ = length;
  }
}

}  // namespace tessera
