#include "scheduler/constraints/grammar_matcher.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "runtime/runner.h"

namespace tessera {

GrammarMatcher::GrammarMatcher(std::shared_ptr<Origin> origin, int vocab, int max_forced)
    : origin_(std::move(origin)), vocab_(vocab), max_forced_(max_forced) {}

bool GrammarMatcher::advance(Token token) {
  pending_.push_back(token);
  return ++generated_ >= next_masked_ && ready_.exchange(false);
}

void GrammarMatcher::follow(std::vector<Token> drafts) {
  drafts_ = std::move(drafts);
  ready_ = false;
}

void GrammarMatcher::work() {
  try {
    find_masks();
  } catch (const std::exception& error) {
    error_ = error.what();
  } catch (...) {
    error_ = "an unknown error";
  }
  ready_ = true;
}

void GrammarMatcher::find_masks() {
  if (!constraint_) {
    const std::lock_guard lock(origin_->mutex);
    constraint_ = origin_->constraint->clone();
  }
  for (const Token token : pending_) constraint_->accept(token);
  pending_.clear();
  next_masked_ = int64_t{generated_} + constraint_->free_tokens();
  masks_.clear();
  if (!add_mask(*constraint_)) throw std::runtime_error("no token can follow");
  forced_ = max_forced_ > 0 ? constraint_->forced(max_forced_) : std::vector<Token>();
  // A tokenizer may have more tokens than its model.
  forced_.erase(std::ranges::find_if(forced_, [&](Token token) { return token >= vocab_; }),
                forced_.end());
  if (drafts_.empty()) return;

  const std::unique_ptr<Constraint> ahead = constraint_->clone();
  try {
    for (const Token draft : std::exchange(drafts_, {})) {
      if ((std::span(masks_).last(mask_words(vocab_))[draft / 32] >> draft % 32 & 1) == 0) break;
      ahead->accept(draft);
      if (!add_mask(*ahead)) break;
    }
  } catch (const std::exception&) {
    return;  // The draft ends here. If the reply takes the same way, it fails then.
  }
}

// False, with no mask added, if it would allow nothing.
bool GrammarMatcher::add_mask(Constraint& constraint) {
  std::vector<uint32_t> mask(mask_words(vocab_));
  constraint.allow(mask);
  if (vocab_ % 32 != 0) mask.back() &= (1U << vocab_ % 32) - 1;
  if (std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) return false;
  masks_.insert(masks_.end(), mask.begin(), mask.end());
  return true;
}

}  // namespace tessera
