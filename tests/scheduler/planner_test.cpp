#include "scheduler/planner.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <utility>

namespace tessera {
namespace {

using Spans = std::vector<std::pair<int, int>>;

constexpr RunnerLimits kLimits{.step_tokens = 2048, .busy_step_tokens = 512};
constexpr RunningView kDecode{.position = 100, .unscheduled = 1, .decoding = true};
constexpr RunningView kDecodeAtPageEnd{
    .position = 128, .unscheduled = 1, .decoding = true, .next_pages = 1, .will_grow = true};

RunningView prompt(int unscheduled, int position = 0) {
  return {.position = position, .unscheduled = unscheduled};
}

Spans spans(const Snapshot& now, const RunnerLimits& limits = kLimits) {
  Spans result;
  for (const auto [sequence, tokens, drafts] : plan_step(now, limits).spans) {
    result.emplace_back(sequence, tokens + drafts);
  }
  return result;
}

TEST_CASE("the budget is large when no sequence waits for a token, at any context length") {
  CHECK(spans({{prompt(9000)}}) == Spans{{0, 2048}});
  CHECK(spans({{prompt(9000, 30000)}}) == Spans{{0, 2048}});
  CHECK(spans({{prompt(1999)}}) == Spans{{0, 1999}});
}

TEST_CASE("on any number of stages, decoding sequences take even turns") {
  RunnerLimits limits = kLimits;
  for (limits.concurrent_steps = 2; limits.concurrent_steps <= 4; ++limits.concurrent_steps)
    for (int count = 1; count <= 9; ++count) {
      Snapshot now{std::vector(count, kDecode)};
      std::vector<int> tokens(count);
      for (int step = 0; step < 60; ++step) {
        const Spans planned = spans(now, limits);
        for (RunningView& seq : now.running) ++seq.idle_steps;
        for (const auto& [sequence, size] : planned) {
          now.running[sequence].idle_steps = 0;
          tokens[sequence] += size;
        }
      }
      CHECK(std::ranges::min(tokens) >= 60 / limits.concurrent_steps);
    }
}

TEST_CASE("drafts take only the pages and rows that decodes can spare") {
  RunnerLimits limits{
      .slots = 3, .step_tokens = 64, .busy_step_tokens = 64, .max_drafts = 3, .chunk_alignment = 1};
  RunningView drafting = kDecode;
  drafting.drafts = {.count = 3, .survival = {1, 1, 1}};
  drafting.draft_pages = 1;
  CHECK(spans({{drafting, drafting}, 2}, limits) == Spans{{0, 4}, {1, 4}});
  CHECK(spans({{drafting, drafting}, 1}, limits) == Spans{{0, 4}, {1, 1}});
  CHECK(spans({{drafting, kDecodeAtPageEnd}, 1}, limits) == Spans{{0, 1}, {1, 1}});
  limits.step_tokens = 6;
  CHECK(spans({{drafting, drafting}, 2}, limits) == Spans{{0, 4}, {1, 2}});
}

TEST_CASE("a prompt that is scored shares its step with decodes, but not with other prefills") {
  RunningView scored = prompt(50);
  scored.scoring = true;
  CHECK(spans({{kDecode, scored, prompt(60), scored}}) == Spans{{0, 1}, {1, 50}, {3, 50}});
  CHECK(spans({{prompt(40), scored, prompt(60)}}) == Spans{{0, 40}, {2, 60}});
}

TEST_CASE("on two stages, a step holds nothing that waits for the step before it, if it can") {
  RunnerLimits limits = kLimits;
  limits.concurrent_steps = 2;
  RunningView recent = kDecode;
  recent.idle_steps = 0;
  CHECK(spans({{recent, recent, recent}}, limits) == Spans{{0, 1}, {1, 1}});
  CHECK(spans({{recent, recent, kDecode}}, limits) == Spans{{2, 1}});
  CHECK(spans({{kDecode, kDecode, recent}}, limits) == Spans{{0, 1}, {1, 1}});
  CHECK(spans({{recent}}, limits) == Spans{{0, 1}});
  CHECK(spans({{recent, prompt(9000)}}, limits) == Spans{{1, 512}});
  CHECK(spans({{kDecode, prompt(9000)}}, limits) == Spans{{0, 1}, {1, 512}});
}

TEST_CASE("decodes go first, and prefill fills its own pass to a multiple of 128") {
  CHECK(spans({{prompt(9000), kDecode, kDecode}}) == Spans{{1, 1}, {2, 1}, {0, 512}});
  CHECK(spans({{kDecode, prompt(9000, 1024)}}) == Spans{{0, 1}, {1, 512}});
  CHECK(spans({{kDecode, prompt(400)}}) == Spans{{0, 1}, {1, 400}});
}

TEST_CASE("beside a decode, prefill chunks shrink with context length but never to nothing") {
  CHECK(spans({{kDecode, prompt(9000, 24576)}}) == Spans{{0, 1}, {1, 256}});
  CHECK(spans({{kDecode, prompt(9000, 3 * 24576)}}) == Spans{{0, 1}, {1, 128}});
  CHECK(spans({{kDecode, prompt(9000, 1 << 30)}}) == Spans{{0, 1}, {1, 32}});
}

TEST_CASE("the busy budget grows with a crowd, and with those about to join it") {
  const auto chunk_beside = [](int decodes, int arrivals = 0) {
    Snapshot now{.running = std::vector(decodes, kDecode), .arrivals = arrivals};
    now.running.push_back(prompt(9000));
    return spans(now, {.step_tokens = 2048, .busy_step_tokens = 512}).back().second;
  };
  CHECK(chunk_beside(62) == 512);
  CHECK(chunk_beside(63) == 1024);
  CHECK(chunk_beside(1, 94) == 1536);
  CHECK(chunk_beside(600) == 2048);
}

TEST_CASE("prefill advances when decodes alone fill the busy budget") {
  Snapshot now{std::vector(40, kDecode)};
  now.running.push_back(prompt(100));
  CHECK(spans(now, {.step_tokens = 512, .busy_step_tokens = 32}).back() == std::pair(40, 32));
}

TEST_CASE("a chunk that does not end its prompt is a multiple of the alignment") {
  constexpr RunnerLimits kOdd{.step_tokens = 75, .busy_step_tokens = 20};
  CHECK(spans({{prompt(75)}}, kOdd) == Spans{{0, 75}});
  CHECK(spans({{prompt(76)}}, kOdd) == Spans{{0, 64}});
  CHECK(spans({{kDecode, prompt(76)}}, kOdd) == Spans{{0, 1}, {1, 32}});
  CHECK(spans({{prompt(5), prompt(76)}}, kOdd) == Spans{{0, 5}});
}

TEST_CASE("replays share the rows that decodes leave, by rank, and keep prefill small") {
  RunnerLimits limits = kLimits;
  limits.slots = 4;
  const auto replay = [](int tokens) {
    return RunningView{.unscheduled = tokens, .replaying = true};
  };
  CHECK(spans({{replay(5), kDecode, replay(90), replay(1)}}, limits) ==
        Spans{{1, 1}, {0, 5}, {2, 14}});
  CHECK(spans({{prompt(9000), replay(90)}}, limits) == Spans{{1, 20}, {0, 512}});
}

TEST_CASE("the shortest prompt is prefilled first, and its step stays small") {
  CHECK(spans({{prompt(9000), prompt(20)}}) == Spans{{1, 20}, {0, 480}});
  CHECK(spans({{prompt(9000), prompt(700)}}) == Spans{{1, 700}});
}

TEST_CASE("a long prompt goes first when it has been passed over, or when a short one awaits it") {
  Snapshot now{{prompt(9000), prompt(700)}};
  SUBCASE("passed over") { now.running[0].passed_over = 3; }
  SUBCASE("awaited") { now.running[0].awaited_in = 64; }
  CHECK(spans(now) == Spans{{0, 2048}});
}

TEST_CASE("out of pages, the lowest priority is pre-empted unless pages are about to return") {
  Snapshot now{.running = {kDecodeAtPageEnd, kDecodeAtPageEnd, kDecode}, .available_pages = 1};
  CHECK(plan_step(now, kLimits).preempt == 2);
  SUBCASE("from one that has left") { now.pages_returning = true; }
  SUBCASE("from one in its last step") { now.running.push_back(prompt(0)); }
  CHECK_FALSE(plan_step(now, kLimits).preempt);
  CHECK(spans(now) == Spans{{0, 1}, {2, 1}});
}

TEST_CASE("a sequence with a deferred sample keeps steps small, and nobody waits for its pages") {
  constexpr RunningView kDeferred{.position = 100, .deferred = true};
  CHECK(spans({{kDeferred, prompt(9000)}}) == Spans{{1, 512}});
  CHECK(plan_step({.running = {kDecodeAtPageEnd, kDeferred}}, kLimits).preempt == 1);
}

TEST_CASE("checkpoints are at the ends of a prompt and a reply, at branches, and sparse between") {
  using Positions = std::vector<int>;
  const auto checkpoints = [](const CheckpointView& seq, int from, int to,
                              Retention kept = {.checkpoint_slots = 9}) {
    Positions positions;
    for (const CheckpointRequest& point : plan_checkpoints(seq, from, to, kept))
      positions.push_back(point.position);
    return positions;
  };
  CHECK(checkpoints({7000, 7000}, 0, 7000) == Positions{2048, 4096, 6144, 6784, 6912});
  CHECK(checkpoints({7000, 7000, Positions{640}}, 0, 2048) == Positions{640, 2048});
  CHECK(checkpoints({7000, 7000}, 2048, 4095).empty());
  CHECK(checkpoints({7000, 7039}, 7039, 7040) == Positions{7040});
  CHECK(checkpoints({200, 1100}, 128, 1100) == Positions{896, 1024});  // After a pre-emption.
  CHECK(checkpoints({7000, 7000}, 0, 2000, {.window = 256}) == Positions{128, 256});
  CHECK(checkpoints({7000, 7000}, 0, 7000, {}).empty());
}

TEST_CASE("admission leaves a page for each sequence that will grow") {
  const Snapshot now{.running = {kDecodeAtPageEnd, kDecode}, .available_pages = 5};
  CHECK(plan_admission(now, {2, 256, 4}, kLimits) == Admission::kAdmit);
  CHECK(plan_admission(now, {2, 320, 5}, kLimits) == Admission::kNoPages);
}

TEST_CASE("one that waits for pages is passed only within what it will leave of the pool") {
  const Snapshot now{.running = {{.pages = 60}, {.pages = 9}}};
  constexpr RunnerLimits kPool{.pages = 100};
  CHECK(may_pass(now, 1, 89, kPool));
  CHECK_FALSE(may_pass(now, 1, 90, kPool));
  CHECK(may_pass(now, 2, 99, kPool));
}

TEST_CASE("a prompt stays queued only behind higher-priority prompts that are no longer than it") {
  const Snapshot now{.running = {prompt(5000)}, .available_pages = 1000};
  CHECK(plan_admission(now, {1, 6000, 94}, kLimits) == Admission::kNoBudget);
  CHECK(plan_admission(now, {0, 6000, 94}, kLimits) == Admission::kAdmit);
  CHECK(plan_admission(now, {1, 20, 1}, kLimits) == Admission::kAdmit);
}

}  // namespace
}  // namespace tessera
