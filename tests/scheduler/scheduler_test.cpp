#include "scheduler/scheduler.h"

#include <doctest/doctest.h>

#include <list>
#include <numeric>
#include <random>

#include "tests/scheduler/fake_runner.h"

namespace tessera::testing {
namespace {

using Sizes = std::vector<std::vector<int>>;

constexpr RunnerLimits kLimits{.vocab = 100000,
                               .context = 16384,
                               .pages = 512,
                               .slots = 4,
                               .step_tokens = 2048,
                               .busy_step_tokens = 512,
                               .depth = 2};

struct Client {
  Request request;
  std::shared_ptr<Channel> channel;
  std::vector<Reply> replies;

  const Outcome& outcome(int choice = 0) const { return replies[choice].outcome.value(); }
  bool answered() const { return !replies[0].tokens.empty(); }
};

// A scheduler on a fake runner, moved by hand.
struct Rig {
  FakeRunner runner;
  Scheduler scheduler;
  std::list<Client> clients;

  explicit Rig(RunnerLimits limits = kLimits, int page_tokens = kPageTokens)
      : runner(limits, page_tokens), scheduler(runner, page_tokens) {}

  Client& submit(const Request& request) {
    const auto sequences =
        make_sequences(request, runner.limits(), std::make_shared<std::atomic<bool>>());
    for (const SequencePtr& seq : sequences) scheduler.add(seq);
    return clients.emplace_back(
        Client{request, sequences[0]->channel, std::vector<Reply>(sequences.size())});
  }
  Client& submit(std::vector<Token> prompt, int max_tokens) {
    return submit({.prompts = {std::move(prompt)}, .max_tokens = max_tokens});
  }

  void cancel(const Client& client, int choice = 0) {
    client.channel->cancel(choice);
    scheduler.drop_cancelled();
    receive();
  }

  void receive() {
    scheduler.deliver();
    for (Client& client : clients) {
      if (client.channel->done()) continue;
      // A deadline in the past, as a wait of no time still sleeps for the timer's slack.
      for (const Update& update : client.channel->wait(std::chrono::milliseconds(-10))) {
        client.replies.at(update.choice).add(update);
      }
    }
  }

  void advance(int turns = 1) {
    for (int i = 0; i < turns; ++i) scheduler.advance();
    receive();
  }

  void advance_until(const std::function<bool()>& done) {
    for (int turns = 0; !done(); ++turns) {
      if (turns == 100000) throw std::logic_error("no progress");
      advance();
    }
  }

  // Runs to the end, and checks every reply and that every page is back.
  void finish() {
    settle();
    for (const Client& client : clients) {
      for (int choice = 0; choice < std::ssize(client.replies); ++choice) check(client, choice);
    }
    clients.clear();
    CHECK(scheduler.stats().pages_used == 0);
  }

  void check(const Client& client, int choice) const {
    const Reply& reply = client.replies[choice];
    Reply expected = expected_reply(client.request, choice, runner.limits());
    const Outcome& outcome = client.outcome(choice);
    if (client.channel->cancelled(choice) && outcome.finish == Finish::kCancelled) {
      expected.tokens.resize(std::min(expected.tokens.size(), reply.tokens.size()));
      if (reply.tokens.empty()) expected.scores.clear();
    } else {
      CHECK(outcome.finish == expected.outcome->finish);
    }
    CHECK(reply.tokens == expected.tokens);
    CHECK(reply.scores == expected.scores);
    CHECK(outcome.generated_tokens == std::ssize(reply.tokens));
    CHECK((client.request.cache_prompt || outcome.cached_tokens == 0));
  }

  void settle() {
    advance_until([&] { return scheduler.idle(); });
  }
};

class Dice {
 public:
  explicit Dice(int seed) : bits_(seed) {}
  int between(int low, int high) { return low + static_cast<int>(bits_() % (high - low + 1)); }
  bool one_in(int n) { return between(1, n) == 1; }

 private:
  std::mt19937 bits_;
};

RunnerLimits random_limits(Dice& dice, int page_tokens) {
  RunnerLimits limits{.vocab = dice.between(2, 12),
                      .pages = dice.between(2, 24),
                      .slots = dice.between(1, 6),
                      .depth = dice.between(1, 3)};
  const int pool = limits.pages * page_tokens;
  limits.context = dice.one_in(3) ? dice.between(2, pool) : pool;
  limits.step_tokens = limits.slots + dice.between(0, 24);
  limits.busy_step_tokens = dice.between(1, limits.step_tokens);
  return limits;
}

// Prompts often begin like an earlier one, or continue its conversation.
Request random_request(Dice& dice, const Rig& rig) {
  const RunnerLimits& limits = rig.runner.limits();
  Request request{.choices = dice.one_in(4) ? dice.between(2, 5) : 1,
                  .sampling = {.seed = static_cast<uint64_t>(dice.between(0, 2)), .logprobs = 0},
                  .max_tokens = dice.one_in(8) ? 0 : dice.between(1, limits.context),
                  .score_prompt = dice.one_in(4),
                  .cache_prompt = !dice.one_in(6)};
  if (dice.one_in(3)) request.stop_tokens = {0};
  do {
    std::vector<Token> prompt;
    if (!rig.clients.empty() && !dice.one_in(3)) {
      const int last = static_cast<int>(rig.clients.size()) - 1;
      const Client& earlier = *std::next(rig.clients.begin(), dice.between(0, last));
      prompt = earlier.request.prompts[0];
      for (const Token token : earlier.replies[0].tokens) prompt.push_back(token);
    }
    const size_t length = dice.between(1, limits.context - std::min(request.max_tokens, 1));
    while (prompt.size() < length) prompt.push_back(dice.between(0, limits.vocab - 1));
    prompt.resize(length);
    request.prompts.push_back(prompt);
  } while (dice.one_in(6));
  return request;
}

TEST_CASE("in random histories, every choice gets what it would get alone") {
  EngineStats seen;
  for (int seed = 0; seed < 400; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const int page_tokens = dice.between(1, 8);
    Rig rig(random_limits(dice, page_tokens), page_tokens);
    const int readiness = dice.between(1, 6);
    rig.runner.is_ready = [&] { return dice.one_in(readiness); };
    for (int event = 0; event < 16; ++event) {
      if (rig.clients.empty() || !dice.one_in(4)) {
        rig.submit(random_request(dice, rig));
      } else {
        const int last = static_cast<int>(rig.clients.size()) - 1;
        const Client& client = *std::next(rig.clients.begin(), dice.between(0, last));
        rig.cancel(client, dice.between(0, client.channel->choices() - 1));
      }
      if (dice.one_in(2)) rig.advance(dice.between(1, 40));
    }
    rig.finish();
    seen.preemptions += rig.scheduler.stats().preemptions;
    seen.cached_tokens += rig.scheduler.stats().cached_tokens;
  }
  // The histories reach what they are meant to test.
  CHECK(seen.preemptions > 1000);
  CHECK(seen.cached_tokens > 10000);
}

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
                .sampling = {.logprobs = 0},
                .max_tokens = 3,
                .score_prompt = true});
  }
  rig.finish();
  CHECK(rig.scheduler.stats().prompt_tokens == 6400 + 6 * 10);
  CHECK(rig.scheduler.stats().cached_tokens == 5 * 6400);
}

TEST_CASE("the cache serves a running request's tokens, unless a request must compute them") {
  Rig rig;
  const Client& first = rig.submit(counting(0, 100), 1000);
  rig.advance_until([&] { return first.replies[0].tokens.size() == 100; });
  Request next{.prompts = first.request.prompts, .sampling = {.logprobs = 0}, .max_tokens = 1};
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

TEST_CASE("a pre-empted choice resumes from the cache") {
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
           .depth = 2},
          4);
  rig.submit(counting(0, 4), 40);
  const Client& scored = rig.submit({.prompts = {counting(100, 50)},
                                     .sampling = {.logprobs = 0},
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

TEST_CASE("with cache_prompt false, the steps depend on neither the cache nor the device's pace") {
  Request request{.prompts = {counting(0, 3000)}, .choices = 6, .cache_prompt = false};
  request.stop_tokens = counting(0, 5000);
  Rig rig;
  Dice dice(1);
  rig.submit(request);
  rig.finish();
  const Sizes first = std::exchange(rig.runner.history, {});
  rig.runner.is_ready = [&] { return dice.one_in(2); };
  rig.submit(request);
  rig.finish();
  CHECK(rig.runner.history == first);
}

}  // namespace
}  // namespace tessera::testing
