#include "scheduler/engine.h"

#include <doctest/doctest.h>

#include <atomic>
#include <latch>
#include <thread>

#include "tests/scheduler/replies.h"

namespace tessera::testing {
namespace {

using namespace std::chrono_literals;

constexpr auto kHang = 120s;
constexpr RunnerLimits kLimits{.vocab = 10000,
                               .context = 1024,
                               .pages = 16,
                               .slots = 3,
                               .step_tokens = 256,
                               .busy_step_tokens = 128,
                               .depth = 2};

Request request_of(Token first, int max_tokens) {
  return {.prompts = {counting(first, 300)}, .max_tokens = max_tokens};
}

std::vector<Reply> read(Stream& stream, int choices = 1) {
  std::vector<Reply> replies(choices);
  while (!stream.done()) {
    const auto updates = stream.wait(kHang);
    if (updates.empty()) throw std::runtime_error("the engine hangs");
    for (const Update& update : updates) replies.at(update.choice).add(update);
  }
  return replies;
}

// Holds the engine's thread inside its first launch.
struct Gate {
  std::latch reached{1}, opened{1};
  bool passed = false;

  explicit Gate(FakeRunner& runner) {
    runner.on_launch = [this] {
      if (std::exchange(passed, true)) return;
      reached.count_down();
      opened.wait();
    };
  }
};

TEST_CASE("requests from many threads each get their own choices") {
  FakeRunner runner(kLimits, kPageTokens);
  Engine engine(runner);
  std::atomic<int> right = 0;
  const auto client = [&](int id) {
    for (int i = 0; i < 5; ++i) {
      Request request = request_of(id % 3 * 1000 + i, 100);
      request.choices = 2;
      engine.submit(request_of(id, 500));  // Abandoned at once.
      Stream stream = engine.submit(request);
      const auto replies = read(stream, 2);
      for (const int c : {0, 1}) {
        right += replies[c].tokens == expected_reply(request, c, kLimits).tokens ? 1 : 0;
      }
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(6);
  for (int id = 0; id < 6; ++id) threads.emplace_back(client, id);
  for (auto& thread : threads) thread.join();
  CHECK(right == 60);
  CHECK(engine.drain(kHang));
  CHECK(engine.failure().empty());
  CHECK(engine.stats().pages_used == 0);
}

TEST_CASE("an outcome has timings, and the stats include it") {
  FakeRunner runner(kLimits, kPageTokens);
  Engine engine(runner);
  Stream stream = engine.submit(request_of(0, 50));
  const Outcome outcome = read(stream)[0].outcome.value();
  CHECK(outcome.queue_seconds > 0);
  CHECK(outcome.prompt_seconds > 0);
  CHECK(outcome.generation_seconds > 0);
  CHECK(engine.stats().generated_tokens == 50);
  CHECK(engine.stats().running == 0);
  CHECK(stream.wait(kHang).empty());
}

TEST_CASE("a request that the runner could not take is refused") {
  FakeRunner runner(kLimits, kPageTokens);
  Engine engine(runner);
  const std::vector<Request> requests = {
      {},
      {.prompts = {{}}},
      {.prompts = {{-1}}},
      {.prompts = {{1}, {kLimits.vocab}}},
      {.prompts = {counting(0, kLimits.context)}},
      {.prompts = {{1}}, .choices = 0},
      {.prompts = {{1}}, .sampling = {{}, {{kLimits.vocab, 1.0F}}}},
      {.prompts = {{1}}, .sampling = {{.logprobs = kMaxTopLogprobs + 1}}},
      {.prompts = {{1}}, .max_tokens = -1},
      {.prompts = {{1}}, .score_prompt = true}};
  for (const Request& request : requests) {
    CHECK_THROWS_AS(engine.submit(request), std::invalid_argument);
  }
}

TEST_CASE("dropping a stream stops its request before the next step") {
  FakeRunner runner(kLimits, kPageTokens);
  Gate gate(runner);
  Engine engine(runner);
  {
    Stream running = engine.submit(request_of(0, 500));
    gate.reached.wait();
    const Stream queued = engine.submit(request_of(1000, 500));
    CHECK(running.wait(1ms).empty());
  }
  gate.opened.count_down();
  CHECK(engine.drain(kHang));
  CHECK(engine.stats().steps == 1);
}

TEST_CASE("draining refuses new requests and finishes the others") {
  FakeRunner runner(kLimits, kPageTokens);
  Gate gate(runner);
  Engine engine(runner);
  Stream running = engine.submit(request_of(0, 500));
  gate.reached.wait();
  Stream queued = engine.submit(request_of(1000, 500));
  CHECK_FALSE(engine.drain(1ms));
  CHECK_THROWS_AS(engine.submit(request_of(0, 1)), EngineUnavailable);
  gate.opened.count_down();
  CHECK(engine.drain(kHang));
  CHECK(read(running)[0].tokens.size() == 500);
  CHECK(read(queued)[0].tokens.size() == 500);
}

TEST_CASE("stopping ends every choice and leaves no step in flight; streams outlive it") {
  FakeRunner runner(kLimits, kPageTokens);
  auto engine = std::make_unique<Engine>(runner);
  Stream stream = engine->submit({.prompts = {{1, 2, 3}}, .choices = 5000});
  CHECK_FALSE(stream.wait(kHang).empty());
  engine.reset();
  CHECK(runner.in_flight() == 0);
  CHECK(read(stream, 5000).back().outcome.value().finish == Finish::kCancelled);
}

TEST_CASE("a constraint that hangs delays no other request, constrained or free") {
  FakeRunner runner(kLimits, kPageTokens);
  std::latch reached{1}, opened{1};
  Engine engine(runner);
  const auto quick = std::make_shared<FakeConstraint>(kLimits.vocab);
  const auto stuck = std::make_shared<FakeConstraint>(kLimits.vocab);
  stuck->on_allow = [&](int accepted) {
    if (accepted != 3) return;
    reached.count_down();
    opened.wait();
  };
  Request request{.prompts = {counting(0, 100)}, .max_tokens = 50, .constraint = stuck};
  Stream waiting = engine.submit(request);
  reached.wait();
  for (const auto& constraint : {std::shared_ptr<FakeConstraint>(), quick}) {
    request.constraint = constraint;
    Stream other = engine.submit(request);
    CHECK(read(other)[0].tokens == expected_reply(request, 0, kLimits).tokens);
  }
  opened.count_down();
  CHECK(read(waiting)[0].tokens == expected_reply(request, 0, kLimits).tokens);
}

TEST_CASE("a device's failure ends all requests with its message, and refuses later ones") {
  FakeRunner runner(kLimits, kPageTokens);
  int calls = 0;
  const auto fault = [&] {
    if (++calls == 20) throw std::runtime_error("the card fell off the bus");
  };
  SUBCASE("in launch") { runner.on_launch = fault; }
  SUBCASE("in collect") { runner.on_collect = fault; }
  Engine engine(runner);
  Request request = request_of(0, 500);
  request.choices = 5;
  Stream stream = engine.submit(request);
  for (const Reply& reply : read(stream, 5)) {
    CHECK(reply.outcome.value().finish == Finish::kError);
    CHECK(reply.outcome.value().error.ends_with("the card fell off the bus"));
  }
  CHECK(engine.failure().ends_with("the card fell off the bus"));
  CHECK_THROWS_AS(engine.submit(request), EngineUnavailable);
  CHECK(engine.drain(kHang));
}

}  // namespace
}  // namespace tessera::testing
