// How steps and grammar masks interleave.
#include <string>

#include "tests/scheduler/rig.h"

namespace tessera::testing {
namespace {

constexpr RunnerLimits kSmallVocabulary = [] {
  RunnerLimits limits = kLimits;
  limits.vocab = 1000;
  return limits;
}();

Request constrained(Token first, int max_tokens, std::function<void(int)> on_allow = [](int) {}) {
  const auto constraint = std::make_shared<FakeConstraint>(kSmallVocabulary.vocab);
  constraint->on_allow = std::move(on_allow);
  return {.prompts = {counting(first, 10)}, .max_tokens = max_tokens, .constraint = constraint};
}

bool when_awaited(Iteration iteration) { return iteration == Iteration::kAwaitsMask; }

TEST_CASE("each mask is computed while the forward pass that it is for is in flight") {
  Rig rig(kSmallVocabulary);
  rig.mask_arrives = when_awaited;
  int overlapped = 0;
  rig.submit(constrained(0, 20, [&](int) { overlapped += rig.runner.forward_in_flight(); }));
  rig.settle();
  CHECK(overlapped == 20);
  CHECK(rig.runner.device_tokens == 19);
  CHECK(rig.scheduler.stats().steps == 20);
  rig.finish();
}

TEST_CASE("a sequence whose masks come within a step misses no step") {
  Rig rig(kSmallVocabulary);
  rig.mask_arrives = when_awaited;
  rig.submit(counting(100, 10), 20);
  rig.submit(constrained(0, 20));
  rig.submit(constrained(200, 20));
  rig.finish();
  CHECK(rig.scheduler.stats().steps == 20);
}

TEST_CASE("tokens that a constraint leaves free wait for no mask") {
  Rig rig(kSmallVocabulary);
  rig.mask_arrives = when_awaited;
  std::vector<int> masked;
  const auto constraint = std::make_shared<FakeConstraint>(kSmallVocabulary.vocab);
  constraint->on_allow = [&](int accepted) { masked.push_back(accepted); };
  constraint->free_run = 7;
  rig.submit({.prompts = {counting(0, 10)}, .max_tokens = 20, .constraint = constraint});
  rig.settle();
  CHECK(masked == std::vector{0, 7, 8, 15, 16});
  rig.finish();
}

TEST_CASE("the others keep two steps in flight while a mask is late") {
  Rig rig(kSmallVocabulary);
  rig.is_patient = [] { return false; };
  rig.mask_arrives = [](Iteration) { return false; };
  Request request = constrained(0, 20);
  SUBCASE("of a request that arrives with them") {}
  SUBCASE("of a request that was alone") {
    request.choices = 2;
    request.cache_prompt = false;
  }
  const Client& late = rig.submit(request);
  if (!request.cache_prompt) rig.advance(5);
  const Client& free = rig.submit(counting(100, 10), 50);
  rig.advance(2 * 50);
  CHECK(free.replies[0].tokens.size() == 50);
  CHECK(rig.runner.device_tokens == 49);
  CHECK_FALSE(late.answered());
  rig.mask_arrives = when_awaited;
  rig.finish();
}

TEST_CASE("a sequence that awaits a mask can be pre-empted, and cancelled") {
  RunnerLimits limits = kSmallVocabulary;
  limits.context = 256;
  limits.pages = 4;
  Rig rig(limits);
  const Client& higher = rig.submit(counting(100, 10), 240);
  const Client& lower = rig.submit(constrained(0, 20));
  rig.advance_until([&] { return lower.replies[0].tokens.size() == 5; });
  rig.is_patient = [] { return false; };
  rig.mask_arrives = [](Iteration) { return false; };
  rig.advance_until([&] { return higher.replies[0].outcome.has_value(); });
  CHECK(rig.scheduler.stats().preemptions == 1);
  SUBCASE("resumed") { rig.mask_arrives = when_awaited; }
  SUBCASE("cancelled") { rig.cancel(lower); }
  rig.finish();
}

TEST_CASE("a constraint that throws ends its own request") {
  Rig rig(kSmallVocabulary);
  rig.submit(counting(100, 10), 20);
  rig.submit(constrained(200, 20));
  Request request = constrained(0, 20, [](int accepted) {
    if (accepted == 4) throw std::runtime_error("the grammar is too deep");
  });
  request.choices = 5;
  const Client& broken = rig.submit(request);
  rig.settle();
  CHECK(broken.replies[0].tokens.size() == 4);
  for (int choice = 0; choice < request.choices; ++choice) {
    CHECK(broken.outcome(choice).finish == Finish::kError);
    CHECK(broken.outcome(choice).error.ends_with("the grammar is too deep"));
  }
  rig.clients.pop_back();
  rig.finish();
}

}  // namespace
}  // namespace tessera::testing
