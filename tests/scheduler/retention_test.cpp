// Where sequences resume when the model has a sliding window, recurrent state or both.
#include "tests/scheduler/rig.h"

namespace tessera::testing {
namespace {

template <class Test>
void with_each_rule(RunnerLimits limits, const Test& test) {
  constexpr int kWindow = 512;
  const int pages = live_window_pages(kWindow, {limits.step_tokens, limits.slots, limits.context});
  for (const Retention kept :
       {Retention{kWindow, pages + 16, 0}, Retention{0, 0, 8}, Retention{kWindow, pages + 16, 8}}) {
    CAPTURE(kept.window);
    CAPTURE(kept.checkpoint_slots);
    limits.retention = kept;
    Rig rig(limits);
    test(rig);
    rig.finish();
  }
}

std::vector<Token> joined(std::vector<Token> first, const std::vector<Token>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

int cached_for(Rig& rig, const std::vector<Token>& prompt) {
  const Client& client = rig.submit(prompt, 1);
  rig.settle();
  return client.outcome().cached_tokens;
}

TEST_CASE("checkpoints do not split a prefill chunk") {
  with_each_rule(kLimits, [](Rig& rig) {
    rig.submit(counting(0, 5000), 1);
    rig.settle();
    CHECK(rig.runner.history == Sizes{{2048}, {2048}, {904}});
  });
}

TEST_CASE("a follow-up turn resumes near the end of a long reply, or of the prompt before it") {
  with_each_rule(kLimits, [](Rig& rig) {
    const std::vector<Token> prompt = counting(0, 3000);
    const Client& first = rig.submit(prompt, 5000);
    rig.settle();
    CHECK(cached_for(rig, joined(joined(prompt, first.replies[0].tokens), {1, 2})) == 7936);
    CHECK(cached_for(rig, joined(prompt, {1, 2})) == 2944);
    CHECK(cached_for(rig, joined(counting(0, 2900), {1, 2})) == 2816);
  });
}

TEST_CASE("the choices of a request compute only their prompt's last tokens again") {
  with_each_rule(kLimits, [](Rig& rig) {
    rig.submit({.prompts = {counting(0, 6500)}, .choices = 6, .max_tokens = 3});
    rig.settle();
    CHECK(rig.scheduler.stats().prompt_tokens == 6400 + 6 * 100);
  });
}

TEST_CASE("simultaneous prompts compute a common prefix once, wherever it ends") {
  with_each_rule(kLimits, [](Rig& rig) {
    for (int i = 1; i <= 3; ++i) rig.submit(joined(counting(0, 2700), counting(i * 10000, 900)), 3);
    rig.settle();
    CHECK(rig.scheduler.stats().cached_tokens == 2 * 2688);
  });
}

TEST_CASE("a prompt that diverges from another leaves a checkpoint there for the next") {
  with_each_rule(kLimits, [](Rig& rig) {
    const auto asking = [](Token first) { return joined(counting(0, 2700), counting(first, 900)); };
    CHECK(cached_for(rig, asking(10000)) == 0);
    CHECK(cached_for(rig, asking(20000)) == 2048);
    CHECK(cached_for(rig, asking(30000)) == 2688);
  });
}

TEST_CASE("with few state slots, long replies do not push out the ends of their prompts") {
  RunnerLimits limits = kLimits;
  limits.retention = {.checkpoint_slots = 9};
  Rig rig(limits);
  for (int i = 0; i < 3; ++i) rig.submit(counting(i * 10000, 1500), 900);
  rig.settle();
  for (int i = 0; i < 3; ++i)
    CHECK(cached_for(rig, joined(counting(i * 10000, 1498), {1, 2, 3})) == 1408);
  rig.finish();
}

TEST_CASE("a turn's first checkpoint outlasts its tool calls, even if the prompt's tail changes") {
  for (const int length : {1500, 1409}) {
    with_each_rule(kLimits, [&](Rig& rig) {
      std::vector<Token> chat = counting(0, length);
      for (int call = 0; call < 12; ++call) {
        const Client& client =
            rig.submit({.prompts = {chat}, .max_tokens = 200, .starts_turn = call == 0});
        rig.settle();
        chat = joined(joined(chat, client.replies[0].tokens), counting(20000, 300));
      }
      const int kept = length - 2;
      CHECK(cached_for(rig, joined(counting(0, kept), counting(30000, 900))) == kept / 128 * 128);
    });
  }
}

TEST_CASE("a pre-empted choice resumes from a checkpoint near its end") {
  RunnerLimits limits = kLimits;
  limits.context = 2048;
  limits.pages = 32;
  with_each_rule(limits, [](Rig& rig) {
    rig.submit(counting(0, 300), 750);
    rig.submit(counting(1000, 300), 750);
    rig.settle();
    CHECK(rig.scheduler.stats().preemptions == 1);
    CHECK(rig.scheduler.stats().prompt_tokens <= 600 + kCheckpointTokens + 1);
  });
}

}  // namespace
}  // namespace tessera::testing
