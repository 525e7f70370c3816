#include "scheduler/scheduler.h"

#include <doctest/doctest.h>

#include <numeric>

#include "tests/scheduler/rig.h"

namespace tessera::testing {
namespace {

TEST_CASE("decoding keeps two steps in flight, and runs none past max_tokens") {
  Rig rig;
  rig.submit(counting(0, 2048), 4);
  rig.finish();
  CHECK(rig.runner.history == Sizes{{2048}, {1}, {1}, {1}});
  CHECK(rig.runner.device_tokens == 3);
  const EngineStats stats = rig.scheduler.stats();
  CHECK(stats.steps == 4);
  CHECK(stats.prompt_tokens == 2048);
  CHECK(stats.generated_tokens == 4);
  CHECK(stats.tiles.visited == 8);
  CHECK(stats.tiles.skipped == 4);
  CHECK(stats.pages_cached == 32);
}

TEST_CASE("a token that is ready is sent before another step is launched") {
  Rig rig;
  rig.runner.is_ready = [] { return true; };
  const Client& client = rig.submit(counting(0, 10), 4);
  rig.advance_until([&] { return client.answered(); });
  CHECK(rig.runner.history.size() == 1);
}

TEST_CASE("a long prefix is computed once") {
  Rig rig;
  SUBCASE("for simultaneous requests") {
    for (int i = 0; i < 6; ++i) {
      auto prompt = counting(0, 6400);
      prompt.insert(prompt.end(), 10, i);
      rig.submit(prompt, 3);
    }
  }
  SUBCASE("for the choices of a request") {
    rig.submit({.prompts = {counting(0, 6410)}, .choices = 6, .max_tokens = 3});
  }
  SUBCASE("for the choices of a scored request") {
    rig.submit({.prompts = {counting(0, 6410)},
                .choices = 6,
                .sampling = {{.logprobs = 0}},
                .max_tokens = 3,
                .score_prompt = true});
  }
  rig.finish();
  CHECK(rig.scheduler.stats().prompt_tokens == 6400 + 6 * 10);
  CHECK(rig.scheduler.stats().cached_tokens == 5 * 6400);
}

TEST_CASE("the prefix cache serves a running request's tokens, unless they must be computed") {
  Rig rig;
  const Client& first = rig.submit(counting(0, 100), 1000);
  rig.advance_until([&] { return first.replies[0].tokens.size() == 100; });
  Request next{.prompts = first.request.prompts, .sampling = {{.logprobs = 0}}, .max_tokens = 1};
  for (const Token token : first.replies[0].tokens) next.prompts[0].push_back(token);
  int cached = 0;
  SUBCASE("a next turn") { cached = 192; }
  SUBCASE("scoring") { next.score_prompt = true; }
  SUBCASE("cache_prompt false") { next.cache_prompt = false; }
  const Client& second = rig.submit(next);
  rig.advance_until([&] { return second.answered(); });
  CHECK(second.outcome().cached_tokens == cached);
  CHECK_FALSE(first.replies[0].outcome);
}

TEST_CASE("max_tokens 0 fills the cache, and may fill the context") {
  Rig rig;
  rig.submit(counting(0, kLimits.context), 0);
  rig.finish();
  CHECK(rig.scheduler.stats().pages_cached == kLimits.context / kPageTokens);
  CHECK(rig.scheduler.stats().generated_tokens == 0);
}

TEST_CASE("a short prompt passes long ones, even more of them than there are slots") {
  for (const int steps : {0, 2, 9, 17}) {
    CAPTURE(steps);
    Rig rig;
    rig.runner.is_ready = [] { return true; };
    for (int i = 0; i < 6; ++i) rig.submit(counting(i * 10000, 7000), 1);
    rig.advance(2 * steps);
    const size_t before = rig.runner.history.size();
    const Client& client = rig.submit(counting(90000, 20), 1);
    rig.advance_until([&] { return client.answered(); });
    CHECK(rig.runner.history.size() == before + 1);
    const auto& step = rig.runner.history.back();
    CHECK(std::reduce(step.begin(), step.end()) <= kLimits.busy_step_tokens);
  }
}

TEST_CASE("a long prompt finishes in an endless flood of short ones") {
  RunnerLimits limits = kLimits;
  SUBCASE("when they compete for the budget") { limits.slots = 16; }
  SUBCASE("when they compete for slots") { limits.slots = 2; }
  SUBCASE("when they compete for pages") {
    limits.context = 8192;
    limits.pages = 128;
  }
  Rig rig(limits);
  Token next = 10000;
  const auto flood = [&] {
    while (rig.scheduler.stats().queued < 4) rig.submit(counting(next++, 500), 3);
    rig.advance();
  };
  for (int i = 0; i < 10; ++i) flood();
  const Client& large = rig.submit(counting(0, 8000), 1);
  for (int i = 0; i < 300 && !large.answered(); ++i) flood();
  CHECK(large.answered());
}

TEST_CASE("a request takes turns with one of many choices or prompts") {
  Request many{.prompts = {counting(0, 100)}, .max_tokens = 100};
  SUBCASE("choices") { many.choices = 128; }
  SUBCASE("prompts") {
    for (int i = 1; i < 128; ++i) many.prompts.push_back(counting(100 * i, 100));
  }
  Rig rig;
  rig.submit(many);
  CHECK(rig.scheduler.stats().queued == 128);
  rig.advance(500);
  const size_t before = rig.runner.history.size();
  const Client& small = rig.submit(counting(90000, 2), 2);
  rig.advance_until([&] { return small.answered(); });
  CHECK(rig.runner.history.size() - before <= 110);  // Until the running choices have ended.
  rig.finish();
}

TEST_CASE("choices that are cancelled before their turn are neither counted nor run") {
  Rig rig;
  const Client& client = rig.submit({.prompts = {counting(0, 10)}, .choices = 4, .max_tokens = 3});
  for (const int choice : {1, 3, 0}) rig.cancel(client, choice);
  CHECK(rig.scheduler.stats().queued == 1);
  rig.finish();
  CHECK(rig.scheduler.stats().generated_tokens == 3);
}

TEST_CASE("requests that fit pass one that waits for pages, without starving it") {
  RunnerLimits limits = kLimits;
  limits.context = 8192;
  limits.pages = 128;
  Rig rig(limits);
  const Client& running = rig.submit(counting(0, 4000), 3000);
  rig.advance_until([&] { return running.answered(); });
  const Client& large = rig.submit(counting(10000, 6000), 1);
  int passed = 0;
  for (Token next = 20000; !running.replies[0].outcome; ++next, ++passed) {
    const Client& small = rig.submit(counting(next, 300), 40);
    rig.advance_until([&] { return small.replies[0].outcome.has_value(); });
  }
  CHECK(passed > 60);  // After 20 of them, their rank alone no longer lets them pass.
  rig.advance(30);
  CHECK(large.answered());
  rig.finish();
}

TEST_CASE("a pre-empted choice resumes from the prefix cache") {
  RunnerLimits limits = kLimits;
  limits.context = 2048;
  limits.pages = 32;
  Rig rig(limits);
  rig.submit(counting(0, 900), 200);
  rig.submit(counting(1000, 900), 200);
  rig.finish();
  CHECK(rig.scheduler.stats().preemptions == 1);
  // The other choice grew by two pages, which came from the end of this one: only they are redone.
  CHECK(rig.scheduler.stats().prompt_tokens <= 1800 + 2 * kPageTokens + 1);
}

TEST_CASE("a prompt that is pre-empted while being scored gets each score once") {
  Rig rig({.vocab = 1000,
           .context = 64,
           .pages = 16,
           .slots = 2,
           .step_tokens = 2,
           .busy_step_tokens = 2,
           .depth = 2,
           .chunk_alignment = 1},
          4);
  rig.submit(counting(0, 4), 40);
  const Client& scored = rig.submit({.prompts = {counting(100, 50)},
                                     .sampling = {{.logprobs = 0}},
                                     .max_tokens = 1,
                                     .score_prompt = true});
  rig.advance_until([&] { return rig.scheduler.stats().preemptions > 0; });
  CHECK(rig.scheduler.stats().prompt_tokens > 8);
  CHECK(scored.replies[0].scores.empty());
  rig.finish();
}

TEST_CASE("no step is launched for a cancelled request, running or queued") {
  RunnerLimits limits = kLimits;
  limits.slots = 1;
  Rig rig(limits);
  const Client& running = rig.submit(counting(0, 10000), 100);
  const Client& queued = rig.submit(counting(20000, 12000), 100);
  rig.advance(2);
  rig.cancel(queued);
  rig.cancel(running);
  CHECK(queued.outcome().finish == Finish::kCancelled);
  CHECK(running.outcome().finish == Finish::kCancelled);
  CHECK(rig.scheduler.stats().pages_used > 0);  // Its steps have not retired.
  rig.finish();
  CHECK(rig.runner.history.size() == 2);
}

TEST_CASE("non-finite logits end one request, and its pages are not used again") {
  Rig rig;
  rig.runner.poison = 70;
  rig.submit(counting(1000, 50), 20);
  const Client& broken = rig.submit(counting(0, 200), 20);
  rig.settle();
  CHECK(broken.outcome().finish == Finish::kError);
  CHECK(broken.replies[0].tokens.empty());
  rig.clients.pop_back();
  rig.submit(counting(0, 200), 20);
  rig.finish();
}

TEST_CASE("if prompts may not reuse replies, a next turn hits only what prefill wrote") {
  RunnerLimits limits = kLimits;
  limits.prompts_reuse_replies = false;
  Rig rig(limits);
  std::vector<Token> chat = counting(0, 100);
  const Client& first = rig.submit(chat, 100);
  rig.settle();
  for (const Token token : first.replies[0].tokens) chat.push_back(token);
  for (const int cached : {64, 192}) {
    const Client& next = rig.submit(chat, 1);
    rig.settle();
    CHECK(next.outcome().cached_tokens == cached);
  }
  rig.finish();
}

TEST_CASE("a pre-empted reply is replayed as decode, several tokens at a time") {
  RunnerLimits limits = kLimits;
  limits.context = 256;
  limits.pages = 4;
  Rig rig(limits);
  for (const Token first : {0, 1000})
    rig.submit({.prompts = {counting(first, 10)}, .max_tokens = 200, .cache_prompt = false});
  rig.finish();
  CHECK(rig.scheduler.stats().preemptions == 1);
  CHECK(std::ranges::count(rig.runner.history, std::vector{limits.decode_rows()}) == 5);
}

}  // namespace
}  // namespace tessera::testing
