#include "server/api/token_filter.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <span>
#include <string>
#include <utility>

#include "server/limits.h"

namespace tessera {
namespace {

using Tokens = std::vector<Token>;

void ban(std::span<uint32_t> mask, Token token) { mask[token / 32] &= ~(1U << token % 32); }

class TokenFilter final : public Constraint {
 public:
  struct Rules {
    std::vector<uint32_t> allowed;
    std::vector<Tokens> bad_words;  // The last token of each is banned after its others.
  };

  explicit TokenFilter(Rules rules) : rules_(std::make_shared<Rules>(std::move(rules))) {}

  std::unique_ptr<Constraint> clone() const override {
    return std::make_unique<TokenFilter>(*this);
  }
  void accept(Token token) override {
    reply_.push_back(token);
    if (reply_.size() > kMaxPhraseTokens) reply_.erase(reply_.begin());
  }
  void allow(std::span<uint32_t> mask) override {
    std::ranges::copy(rules_->allowed, mask.begin());
    for (const Tokens& word : rules_->bad_words)
      if (std::mismatch(word.rbegin() + 1, word.rend(), reply_.rbegin(), reply_.rend()).first ==
          word.rend())
        ban(mask, word.back());
  }

 private:
  std::shared_ptr<const Rules> rules_;
  Tokens reply_;  // Only as much of its end as a word can have, so that a clone is cheap.
};

class MinTokens final : public Constraint {
 public:
  MinTokens(int count, Tokens stops, const Constraint* other)
      : left_(count), stops_(std::move(stops)), other_(other) {}

  std::unique_ptr<Constraint> clone() const override { return std::make_unique<MinTokens>(*this); }
  void accept(Token token) override {
    if (other_) other_->accept(token);
    left_ = std::max(left_ - 1, 0);
  }
  void allow(std::span<uint32_t> mask) override {
    other_.allow(mask);
    if (left_ == 0) return;
    for (const Token token : stops_)
      if (std::cmp_less(token / 32, mask.size())) ban(mask, token);
    if (std::ranges::all_of(mask, [](uint32_t bits) { return bits == 0; })) other_.allow(mask);
  }
  int free_tokens() const override {
    if (left_ > 0) return 0;
    return other_ ? other_->free_tokens() : std::numeric_limits<int>::max();
  }
  std::vector<Token> forced(int most) override {
    Tokens tokens = other_ ? other_->forced(most) : Tokens();
    tokens.erase(std::ranges::find_first_of(tokens, stops_), tokens.end());
    return tokens;
  }

 private:
  int left_;
  Tokens stops_;
  OwnedConstraint other_;
};

std::vector<uint32_t> read_allowed(const Field& field, int vocab) {
  std::vector<uint32_t> mask(mask_words(vocab), field ? 0 : ~0U);
  if (!field) return mask;
  for (const Token token : field.tokens(vocab)) mask[token / 32] |= 1U << token % 32;
  return mask;
}

// A word has other tokens after a space than at the start of a line.
std::vector<Tokens> read_bad_words(const Field& field, const ServedModel& model) {
  if (field.size() > kMaxBadWords)
    field.refuse(fmt::format("may hold at most {} words", kMaxBadWords));
  std::vector<Tokens> words;
  for (size_t i = 0; i < field.size(); ++i) {
    const std::string& given = field.at(i).text();
    const std::string word = given.substr(std::min(given.find_first_not_of(' '), given.size()));
    if (word.empty()) field.at(i).refuse("must not be blank");
    for (const std::string& spelling : {word, ' ' + word})
      words.push_back(encode_phrase(field.at(i), spelling, model.tokenizer));
  }
  std::erase_if(words,
                [&](const Tokens& word) { return word.empty() || word.back() >= model.vocab(); });
  return words;
}

}  // namespace

std::shared_ptr<const Constraint> read_token_filter(const Field& body, const ServedModel& model) {
  const Field allowed = body["allowed_token_ids"], bad_words = body["bad_words"];
  if (!allowed && (!bad_words || bad_words.size() == 0)) return nullptr;
  TokenFilter::Rules rules{.allowed = read_allowed(allowed, model.vocab())};
  if (bad_words) rules.bad_words = read_bad_words(bad_words, model);

  std::vector<uint32_t> always_allowed = rules.allowed;
  for (const Tokens& word : rules.bad_words) ban(always_allowed, word.back());
  if (std::ranges::all_of(always_allowed, [](uint32_t bits) { return bits == 0; }))
    allowed.refuse("must hold a token, and one that ends none of 'bad_words'");
  return std::make_shared<TokenFilter>(std::move(rules));
}

void require_min_tokens(Request& work, int count) {
  work.constraint = std::make_shared<MinTokens>(count, work.stop_tokens, work.constraint.get());
}

std::vector<Token> encode_phrase(const Field& source, std::string_view text,
                                 const Tokenizer& tokenizer) {
  try {
    return tokenizer.encode(text, {.parse_special = false, .give_up_above = kMaxPhraseTokens});
  } catch (const TextTooLong&) {
    source.refuse(fmt::format("may hold at most {} tokens", kMaxPhraseTokens));
  }
}

}  // namespace tessera
