// Requests share work only within a salt, and a request's choices share their prompt.
#include "tests/scheduler/rig.h"

namespace tessera::testing {
namespace {

constexpr int kLength = 3000;

Request salted(const std::string& salt) {
  return {.prompts = {counting(0, kLength)}, .max_tokens = 2, .cache_salt = salt};
}

TEST_CASE("a prefix serves only its own salt, for every kind of cache") {
  RunnerLimits limits = kLimits;
  const int pages = live_window_pages(512, {limits.step_tokens, limits.slots, limits.context});
  SUBCASE("full attention") {}
  SUBCASE("a sliding window") { limits.retention = {512, pages + 128, 0}; }
  SUBCASE("recurrent state") { limits.retention = {0, 0, 32}; }
  Rig rig(limits);
  for (const int expected : {0, 2944}) {
    for (const char* const salt : {"", "north", "north "}) {
      const Client& client = rig.submit(salted(salt));
      rig.settle();
      CHECK(client.outcome().cached_tokens == expected);
    }
  }
  rig.finish();
}

TEST_CASE("a request does not wait for a running prefix of another salt") {
  const auto steps = [](const Request& second) {
    RunnerLimits limits = kLimits;
    limits.step_tokens = 4096;
    Rig rig(limits);
    rig.submit(salted("north"));
    rig.submit(second);
    rig.finish();
    return rig.runner.history;
  };
  Request unrelated = salted("north");
  unrelated.prompts = {counting(5000, kLength)};
  CHECK(steps(salted("south")) == steps(unrelated));
  CHECK(steps(salted("north")) != steps(unrelated));
}

TEST_CASE("choices that wait do not copy their prompt") {
  const auto sequences = make_sequences({.prompts = {counting(0, kLength)}, .choices = 3}, kLimits,
                                        std::make_shared<std::atomic<bool>>());
  sequences[0]->tokens.push_back(7);
  CHECK(sequences[0]->known() == kLength + 1);
  CHECK(sequences[1]->known() == kLength);
  CHECK(sequences[1]->tokens.begin() == sequences[2]->tokens.begin());
}

}  // namespace
}  // namespace tessera::testing
