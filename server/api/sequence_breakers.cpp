#include "server/api/sequence_breakers.h"

#include <algorithm>
#include <map>

namespace tessera {
namespace {

class Search {
 public:
  explicit Search(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  void add(Token head, const std::vector<std::string>& texts) {
    const std::string_view word = tokenizer_.bytes(head);
    const auto holds = [&](std::string_view text) { return word.find(text) != word.npos; };
    const auto first = std::ssize(found.heads);
    if (std::ranges::any_of(texts, holds)) found.heads.push_back({head});
    for (const std::string_view text : texts)
      for (size_t length = 1; length < text.size() && length <= word.size(); ++length)
        if (word[word.size() - length] == text[0] && word.ends_with(text.substr(0, length)) &&
            !holds(text))
          add_tail(head, text.substr(length));
    std::ranges::sort(found.heads.begin() + first, found.heads.end(), {}, &DryBreaker::tail_length);
  }

  DryBreakers found;

 private:
  void add_tail(Token head, std::string_view rest) {
    const auto [known, is_new] = tails_.try_emplace(rest);
    DryBreaker& tail = known->second;
    if (is_new) {
      std::vector<Token> tokens =
          tokenizer_.encode(rest, {.parse_special = false, .continues = true});
      tokens.resize(std::min<size_t>(tokens.size(), kMaxBreakerTail));
      tail = {0, static_cast<uint16_t>(found.tails.size()), static_cast<uint16_t>(tokens.size())};
      found.tails.insert(found.tails.end(), tokens.begin(), tokens.end());
    }
    found.heads.push_back({head, tail.tail_start, tail.tail_length});
  }

  const Tokenizer& tokenizer_;
  std::map<std::string_view, DryBreaker> tails_;
};

}  // namespace

std::shared_ptr<const DryBreakers> SequenceBreakers::find(const std::vector<std::string>& texts,
                                                          int vocab) const {
  if (const std::lock_guard lock(mutex_); last_ && texts == last_texts_) return last_;
  Search search(tokenizer_);
  for (Token token = 0; token < vocab; ++token) {
    search.add(token, texts);
    if (search.found.heads.size() > DryBreakers::most(vocab) ||
        search.found.tails.size() > DryBreakers::kMaxTailTokens)
      return nullptr;
  }
  const std::lock_guard lock(mutex_);
  last_texts_ = texts;
  return last_ = std::make_shared<const DryBreakers>(std::move(search.found));
}

}  // namespace tessera
