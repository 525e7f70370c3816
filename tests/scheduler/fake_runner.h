// A Runner whose model is a hash. A cache entry is the hash of its token and all before it, so a
// sequence that reads an entry other than its own is caught at once. A breach of the Runner's
// contract or of the cache's invariants throws std::logic_error.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <stdexcept>
#include <vector>

#include "kernels/sampling.h"
#include "models/runner.h"
#include "scheduler/request.h"

namespace tessera::testing {

inline uint64_t chain(uint64_t state, Token token) { return mix_bits(state * 31 + token); }

inline SampleResult fake_score(uint64_t state, Token token) {
  return {.token = token, .logprob = -static_cast<float>(chain(state, token) % 4096)};
}

// It depends on how many tokens were generated, as penalties do.
inline SampleResult fake_sample(uint64_t state, uint64_t seed, size_t generated, int vocab) {
  return fake_score(state, static_cast<Token>(mix_bits(state + seed * 977 + generated) % vocab));
}

class FakeRunner : public Runner {
 public:
  struct Span {
    int slot, position, size;
    std::vector<Token> tokens, score;
    std::vector<int32_t> pages;
    bool sample;
    int owner;  // Counts the calls of start().
  };
  using Step = std::vector<Span>;

  std::function<bool()> is_ready = [] { return false; };
  std::function<void()> on_launch = [] {};
  std::function<void()> on_collect = [] {};
  Token poison = -1;  // The next time that this token is computed, its entry is NaN.
  std::vector<std::vector<int>> history;  // The sizes of each step's spans.
  int device_tokens = 0;                  // Spans whose token had not reached the host.

  FakeRunner(RunnerLimits limits, int page_tokens)
      : limits_(limits),
        page_tokens_(page_tokens),
        entries_(static_cast<size_t>(limits.pages) * page_tokens),
        slot_owner_(limits.slots, -1) {}

  int in_flight() const { return static_cast<int>(steps_.size()); }
  const Step& newest() const { return steps_.back(); }

  const RunnerLimits& limits() const override { return limits_; }

  void start(int slot, const Sampling& sampling, std::span<const Token> generated) override {
    slot_owner_.at(slot) = static_cast<int>(owners_.size());
    owners_.push_back({.seed = sampling.seed, .generated = generated.size()});
  }

  void launch(std::span<const StepSpan> spans) override {
    expect(!spans.empty() && in_flight() < limits_.depth, "an empty step, or too many");
    Step step;
    std::set<int> slots;
    int tokens = 0;
    auto& sizes = history.emplace_back();
    for (const StepSpan& span : spans) {
      step.push_back(copy(span));
      expect(slots.insert(span.slot).second, "two spans in one slot");
      tokens += sizes.emplace_back(step.back().size);
      device_tokens += span.tokens.empty() ? 1 : 0;
    }
    expect(tokens <= limits_.step_tokens, "a step beyond the budget");
    steps_.push_back(std::move(step));
    check_writes_are_private();
    on_launch();
  }

  bool ready() const override {
    expect(!steps_.empty(), "ready() with no step");
    return is_ready();
  }

  StepResult collect() override {
    expect(!steps_.empty(), "collect() with no step");
    on_collect();
    StepResult result{.tiles = {.visited = 2, .skipped = 1}};
    for (const Span& span : steps_.front()) run(span, result.samples);
    steps_.pop_front();
    return result;
  }

 private:
  struct Entry {
    uint64_t before = 0, state = 0;
    bool finite = true;
  };
  struct Owner {
    uint64_t seed = 0;
    size_t generated = 0;
    Token chosen = -1;
    int next_position = -1;
  };

  static void expect(bool condition, const char* breach) {
    if (!condition) throw std::logic_error(breach);
  }

  Span copy(const StepSpan& span) {
    const int size = std::max(1, static_cast<int>(span.tokens.size()));
    const int end = span.position + size;
    const int owner = slot_owner_.at(span.slot);
    int& next = owners_.at(owner).next_position;
    expect(next < 0 || next == span.position, "a gap between spans");
    next = end;
    expect(end <= limits_.context, "a span beyond the context");
    expect(std::ssize(span.pages) == (end + page_tokens_ - 1) / page_tokens_, "a wrong page count");
    expect(span.score.empty() || std::ssize(span.score) == size - (span.sample ? 1 : 0),
           "a wrong score count");
    return {span.slot,
            span.position,
            size,
            {span.tokens.begin(), span.tokens.end()},
            {span.score.begin(), span.score.end()},
            {span.pages.begin(), span.pages.end()},
            span.sample,
            owner};
  }

  // No other sequence uses, in any step in flight, a page that the newest step writes.
  void check_writes_are_private() const {
    std::map<int32_t, int> writers;
    for (const Span& span : newest()) {
      for (size_t i = span.position / page_tokens_; i < span.pages.size(); ++i) {
        expect(writers.emplace(span.pages[i], span.owner).second, "a page written twice");
      }
    }
    for (const Step& step : steps_) {
      for (const Span& span : step) {
        for (const int32_t page : span.pages) {
          const auto writer = writers.find(page);
          expect(writer == writers.end() || writer->second == span.owner, "a shared page written");
        }
      }
    }
  }

  Entry& entry(const Span& span, int position) {
    return entries_.at(span.pages[position / page_tokens_] * page_tokens_ +
                       position % page_tokens_);
  }

  void run(const Span& span, std::vector<SampleResult>& samples) {
    Owner& owner = owners_[span.owner];
    uint64_t state = 1;
    bool finite = true;
    for (int position = 0; position < span.position; ++position) {
      const Entry& cached = entry(span, position);
      expect(cached.before == state, "a sequence read another's entry");
      state = cached.state;
      finite = finite && cached.finite;
    }
    for (int i = 0; i < span.size; ++i) {
      const Token token = span.tokens.empty() ? owner.chosen : span.tokens[i];
      expect(token >= 0, "no token was sampled in this slot");
      if (token == poison) {
        finite = false;
        poison = -1;
      }
      entry(span, span.position + i) = {state, chain(state, token), finite};
      state = chain(state, token);
      if (i < std::ssize(span.score)) {
        samples.emplace_back(fake_score(state, span.score[i])).finite = finite;
      }
    }
    if (span.sample) {
      samples.push_back(fake_sample(state, owner.seed, owner.generated++, limits_.vocab));
      samples.back().finite = finite;
      owner.chosen = samples.back().token;
    }
  }

  RunnerLimits limits_;
  int page_tokens_;
  std::vector<Entry> entries_;
  std::vector<int> slot_owner_;
  std::vector<Owner> owners_;
  std::deque<Step> steps_;
};

// All that one choice has been sent.
struct Reply {
  std::vector<Token> tokens;
  std::vector<float> scores;
  std::optional<Outcome> outcome;

  void add(const Update& update) {
    if (outcome) throw std::logic_error("an update after the outcome");
    if (update.prompt_scores) {
      if (!tokens.empty()) throw std::logic_error("scores after a token");
      for (const SampleResult& score : *update.prompt_scores) scores.push_back(score.logprob);
    }
    if (update.token) tokens.push_back(update.token->token);
    outcome = update.outcome;
  }
};

// What a choice must get, worked out with no cache, slot or step.
inline Reply expected_reply(const Request& request, int choice, const RunnerLimits& limits) {
  const auto& prompt = request.prompts[choice / request.choices];
  Reply reply{.outcome = Outcome{.finish = Finish::kLength}};
  uint64_t state = 1;
  for (size_t i = 0; i < prompt.size(); ++i) {
    if (i > 0 && request.score_prompt) reply.scores.push_back(fake_score(state, prompt[i]).logprob);
    state = chain(state, prompt[i]);
  }
  const uint64_t seed = request.sampling.seed + choice % request.choices;
  while (std::ssize(reply.tokens) < request.max_tokens &&
         std::ssize(prompt) + std::ssize(reply.tokens) < limits.context) {
    const Token token = fake_sample(state, seed, reply.tokens.size(), limits.vocab).token;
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
