// Requests for the fake runner, and the replies that they must get.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

#include "scheduler/request.h"
#include "tests/scheduler/fake_runner.h"

namespace tessera::testing {

// Allows about a third of the tokens. Which, depends on every token that it has accepted.
class FakeConstraint : public Constraint {
 public:
  explicit FakeConstraint(int vocab) : vocab_(vocab) {}

  std::function<void(int accepted)> on_allow = [](int) {};
  int free_run = 0;  // So many tokens may be anything before each one that is bound.

  std::unique_ptr<Constraint> clone() const override {
    return std::make_unique<FakeConstraint>(*this);
  }

  void accept(Token token) override {
    if (!allows(token)) throw std::logic_error("a token was not allowed");
    state_ = chain(state_, token);
    ++accepted_;
  }

  void allow(std::span<uint32_t> mask) override {
    on_allow(accepted_);
    std::ranges::fill(mask, 0);
    for (Token token = 0; token < vocab_; ++token) {
      if (allows(token)) mask[token / 32] |= 1U << token % 32;
    }
  }

  int free_tokens() const override { return free_run - accepted_ % (free_run + 1); }

 private:
  bool allows(Token token) const {
    return free_tokens() > 0 || (state_ + token) % std::min(3, vocab_) == 0;
  }

  int vocab_;
  uint64_t state_ = 1;
  int accepted_ = 0;
};

// All that one choice has been sent.
struct Reply {
  std::vector<Token> tokens;
  std::vector<float> scores, pooled;
  std::optional<Outcome> outcome;
  int drafted_tokens = 0, accepted_tokens = 0;

  void add(const Update& update) {
    if (outcome) throw std::logic_error("an update after the outcome");
    if (update.prompt_scores) {
      if (!tokens.empty()) throw std::logic_error("scores after a token");
      for (const SampleResult& score : *update.prompt_scores) scores.push_back(score.logprob);
    }
    if (update.token) {
      tokens.push_back(update.token->token);
      drafted_tokens = update.drafted_tokens;
      accepted_tokens = update.accepted_tokens;
    }
    pooled = update.pooled;
    outcome = update.outcome;
  }
};

// What a choice must get, worked out with no cache, slot or step.
inline Reply expected_reply(const Request& request, int choice, const RunnerLimits& limits) {
  const auto& prompt = request.prompts[choice / request.choices];
  Reply reply{.outcome = Outcome{.finish = Finish::kLength}};
  const std::vector<Token> seen = with_images(prompt, 0, request.images);
  uint64_t state = 1;
  for (size_t i = 0; i < prompt.size(); ++i) {
    if (i > 0 && request.score_prompt) reply.scores.push_back(fake_score(state, prompt[i]).logprob);
    state = chain(state, seen[i]);
  }
  for (int i = 0; i < limits.pooler.size; ++i) reply.pooled.push_back(fake_pooled(state, i));
  if (pools(limits.pooler)) return {.pooled = reply.pooled, .outcome = Outcome{Finish::kStop}};
  const std::unique_ptr<Constraint> rule =
      request.constraint ? request.constraint->clone() : nullptr;
  std::vector<uint32_t> mask(rule ? mask_words(limits.vocab) : 0);
  const uint64_t seed = request.sampling.seed + choice % request.choices;
  while (std::ssize(reply.tokens) < request.max_tokens &&
         std::ssize(prompt) + std::ssize(reply.tokens) < limits.context) {
    if (rule) rule->allow(mask);
    const Token token = fake_sample(state, seed, reply.tokens.size(), limits.vocab, mask).token;
    if (rule) rule->accept(token);
    reply.tokens.push_back(token);
    state = chain(state, token);
    if (std::ranges::count(request.stop_tokens, token) > 0) {
      reply.outcome = Outcome{.finish = Finish::kStop};
      break;
    }
  }
  return reply;
}

// `length` tokens that count up from `first`.
inline std::vector<Token> counting(Token first, int length) {
  std::vector<Token> tokens(length);
  for (Token& token : tokens) token = first++;
  return tokens;
}

}  // namespace tessera::testing
