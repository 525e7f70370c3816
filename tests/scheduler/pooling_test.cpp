// Models that embed or rank: many prompts to a step, and one result for each.
#include <numeric>

#include "tests/scheduler/rig.h"

namespace tessera::testing {
namespace {

constexpr Pooler kEncoder{Task::kEmbed, Pooling::kMean, 3, true};
constexpr Pooler kDecoder{Task::kEmbed, Pooling::kLast, 3};

RunnerLimits limits_for(Pooler pooler) {
  RunnerLimits limits = kLimits;
  limits.context = limits.step_tokens;
  limits.slots = 32;
  limits.pooler = pooler;
  return limits;
}

Request batch(int prompts, int length) {
  Request request;
  for (int i = 0; i < prompts; ++i) request.prompts.push_back(counting(i, length));
  return request;
}

TEST_CASE("prompts fill a step across requests, and the next step leaves before it ends") {
  Rig rig(limits_for(kEncoder));
  for (int i = 0; i < 4; ++i) rig.submit(batch(16, 16));
  rig.advance(2);
  CHECK(rig.runner.history == Sizes(2, std::vector(32, 16)));
  CHECK(rig.runner.in_flight() == 2);
  CHECK(rig.scheduler.stats().running == 64);
  rig.finish();
}

TEST_CASE("an encoder's prompt is never cut or cached, and a long one has a step of its own") {
  Rig rig(limits_for(kEncoder));
  rig.submit({.prompts = {counting(0, 300), counting(0, 300), counting(0, 2048), counting(0, 9)}});
  rig.finish();
  CHECK(rig.runner.history == Sizes{{300}, {300, 9}, {2048}});
  CHECK(rig.scheduler.stats().pages_cached == 0);
  CHECK_THROWS_AS(rig.submit(batch(1, 2049)), std::invalid_argument);
}

TEST_CASE("a decoder's prompts are chunked, and share their prefix") {
  Rig rig(limits_for(kDecoder));
  const Client& client = rig.submit({.prompts = {counting(0, 1000), counting(0, 1010)}});
  rig.settle();
  CHECK(rig.runner.history.front() == std::vector{512});
  CHECK(client.outcome(1).cached_tokens == 960);
  rig.finish();
}

TEST_CASE("a small request does not wait for a huge one") {
  Rig rig(limits_for(kEncoder));
  rig.submit(batch(2000, 20));
  rig.advance(10);
  const size_t before = rig.runner.history.size();
  const Client& small = rig.submit(batch(1, 100));
  rig.advance_until([&] { return small.replies[0].outcome.has_value(); });
  CHECK(rig.runner.history.size() - before <= 4);
  rig.finish();
}

TEST_CASE("a result that is not finite fails its own prompt") {
  Rig rig(limits_for(kDecoder));
  rig.runner.poison = 0;
  const Client& client = rig.submit(batch(2, 10));
  rig.settle();
  CHECK(client.outcome(0).finish == Finish::kError);
  rig.check(client, 1);
}

TEST_CASE("in random histories, every prompt gets the pooled result that it would get alone") {
  for (int seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const int page_tokens = dice.between(1, 8);
    RunnerLimits limits{.vocab = dice.between(1, 3),
                        .pages = dice.between(2, 24),
                        .slots = dice.between(1, 8),
                        .depth = dice.between(1, 3),
                        .chunk_alignment = std::gcd(page_tokens, dice.between(1, 8)),
                        .pooler = seed % 2 == 0 ? kEncoder : kDecoder};
    limits.context = dice.between(1, limits.pages * page_tokens);
    limits.step_tokens = std::max(dice.between(8, 30), seed % 2 == 0 ? limits.context : 0);
    limits.busy_step_tokens = dice.between(1, limits.step_tokens);
    Rig rig(limits, page_tokens, {.host_pages = dice.between(0, 1) * 20});
    rig.runner.is_ready = [&] { return dice.one_in(3); };
    for (int event = 0; event < 10; ++event) {
      Request request = batch(dice.between(1, 6), 0);
      for (std::vector<Token>& prompt : request.prompts) {
        prompt.resize(dice.between(1, limits.context));
        for (Token& token : prompt) token = dice.between(0, limits.vocab - 1);
      }
      const Client& client = rig.submit(request);
      rig.advance(dice.between(0, 6));
      if (dice.one_in(4)) rig.cancel(client);
    }
    rig.finish();
  }
}

}  // namespace
}  // namespace tessera::testing
