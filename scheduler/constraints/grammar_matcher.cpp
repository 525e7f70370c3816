#include "scheduler/constraints/grammar_matcher.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "runtime/runner.h"

namespace tessera {

GrammarMatcher::GrammarMatcher(std::shared_ptr<Origin> origin, int vocab)
    : origin_(std::move(origin)), vocab_(vocab) {}

bool GrammarMatcher::advance(Token token) {
  pending_.push_back(token);
  if (++generated_ < next_masked_) return false;
  ready_ = false;
  return true;
}

void GrammarMatcher::work() {
  try {
    find_mask();
  } catch (const std::exception& error) {
    error_ = error.what();
  } catch (...) {
    error_ = "an unknown error";
  }
  ready_ = true;
}

void GrammarMatcher::find_mask() {
  if (!constraint_) {
    const std::lock_guard lock(origin_->mutex);
    constraint_ = origin_->constraint->clone();
  }
  for (const Token token : pending_) constraint_->accept(token);
  pending_.clear();
  next_masked_ = int64_t{generated_} + constraint_->free_tokens();
  mask_.resize(mask_words(vocab_));
  constraint_->allow(mask_);
  if (vocab_ % 32 != 0) mask_.back() &= (1U << vocab_ % 32) - 1;
  if (std::ranges::all_of(mask_, [](uint32_t word) { return word == 0; }))
    throw std::runtime_error("no token can follow");
}

}  // namespace tessera
