// Seeded random histories of arrivals, cancellations, timing and the acceptance of drafts.
#include <numeric>

#include "tests/scheduler/rig.h"
#include "tests/scratch_folder.h"

namespace tessera::testing {
namespace {

struct Scenario {
  bool windows = false;
  bool state = false;
  bool constraints = false;
  bool drafts = false;
  bool host_tier = false;
  bool disk_tier = false;
  bool images = false;
};

// What some histories reached.
struct Coverage {
  int64_t preemptions = 0, cached_tokens = 0, loaded_tokens = 0, read_bytes = 0;
  int accepted = 0, rejected = 0, device_positions = 0, guessed = 0, masked = 0, encoded = 0;
};

RunnerLimits random_limits(Dice& dice, int page_tokens) {
  RunnerLimits limits{.vocab = dice.between(2, 12),
                      .pages = dice.between(2, 24),
                      .slots = dice.between(1, 6),
                      .depth = dice.between(1, 4)};
  const int pool = limits.pages * page_tokens;
  limits.context = dice.one_in(3) ? dice.between(2, pool) : pool;
  limits.chunk_alignment = std::gcd(page_tokens, dice.between(1, 8));
  limits.prompts_reuse_replies = !dice.one_in(3);
  limits.step_tokens = std::max(limits.slots + dice.between(0, 24), limits.chunk_alignment);
  limits.busy_step_tokens = dice.between(1, limits.step_tokens);
  limits.concurrent_steps = std::max(limits.depth - 1, 1);
  return limits;
}

// Prompts often begin like an earlier one, or continue its conversation.
Request random_request(Dice& dice, const Rig& rig) {
  const RunnerLimits& limits = rig.runner.limits();
  Request request{.choices = dice.one_in(4) ? dice.between(2, 5) : 1,
                  .sampling = {{.seed = static_cast<uint64_t>(dice.between(0, 2)), .logprobs = 0}},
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

// Few images, at a few places, so that prompts often differ in nothing else.
void add_images(Dice& dice, Rig& rig, Request& request, int most_tokens) {
  request.prompts.resize(1);
  const auto length = static_cast<int>(request.prompts[0].size());
  for (int at = dice.between(0, 1); at + most_tokens <= length; at += most_tokens + at % 3) {
    const int id = dice.one_in(8) ? dice.between(0, 2) : 0;
    if (!dice.one_in(16))
      request.images.push_back(rig.encoder.image(id, at, id == 2 ? 1 : most_tokens));
  }
}

// Often with no window page to spare.
Retention random_retention(Dice& dice, const RunnerLimits& limits, int page_tokens,
                           Scenario scenario) {
  Retention kept{.checkpoint_slots = scenario.state ? dice.between(1, 12) : 0,
                 .checkpoint_interval = page_tokens * dice.between(1, 3)};
  if (!scenario.windows) return kept;
  kept.window = dice.between(1, 4 * page_tokens);
  kept.window_pages =
      live_window_pages(kept.window + limits.depth * limits.max_drafts,
                        {limits.step_tokens, limits.slots, limits.context, limits.decode_rows()},
                        page_tokens) +
      (dice.one_in(2) ? 0 : dice.between(1, 20));
  return kept;
}

void play_history(int seed, Scenario scenario, Coverage& seen) {
  Dice dice(seed);
  const int page_tokens = dice.between(1, 8);
  RunnerLimits limits = random_limits(dice, page_tokens);
  if (scenario.drafts) {
    limits.max_drafts = dice.between(1, 9);
    limits.drafting = {.lookup = seed % 3 != 0,
                       .neural = seed % 3 != 1,
                       .min_drafts = dice.one_in(2) ? limits.max_drafts : 0,
                       .row_cost = 0.05F};
  }
  const int image_tokens = scenario.images ? dice.between(1, limits.step_tokens) : 0;
  if (!scenario.state && seed % 2 == 0) limits.bidirectional_image_tokens = image_tokens;
  limits.retention = random_retention(dice, limits, page_tokens, scenario);
  std::optional<ScratchFolder> folder;
  RigTiers tiers{.host_pages = scenario.host_tier ? dice.between(1, 40) : 0};
  if (scenario.disk_tier) tiers.folder = folder.emplace().path();
  Rig rig(limits, page_tokens, tiers);
  rig.copier.is_quick = [&] { return seed % 2 == 0 && dice.one_in(3); };
  const int readiness = dice.between(1, 6);
  const int lateness = dice.between(1, 8);
  rig.runner.is_ready = [&] { return dice.one_in(readiness); };
  rig.runner.draft_is_right = [&] { return !dice.one_in(1 + seed % 5); };
  rig.is_patient = [&] { return dice.one_in(2); };
  rig.mask_arrives = [&](Iteration) { return dice.one_in(lateness); };
  if (scenario.images) rig.image_arrives = [&] { return dice.one_in(lateness); };
  for (int event = 0; event < 16; ++event) {
    if (rig.clients.empty() || !dice.one_in(4)) {
      Request request = random_request(dice, rig);
      if (scenario.images && !dice.one_in(4)) add_images(dice, rig, request, image_tokens);
      if (scenario.constraints && dice.one_in(2)) {
        const auto constraint = std::make_shared<FakeConstraint>(limits.vocab);
        constraint->free_run = dice.one_in(2) ? 0 : dice.between(1, 6);
        request.constraint = constraint;
      }
      if (scenario.drafts && dice.one_in(2)) {
        request.prediction = expected_reply(request, 0, limits).tokens;
        for (Token& token : request.prediction) token = dice.one_in(8) ? 0 : token;
      }
      rig.submit(request);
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
  seen.loaded_tokens += rig.scheduler.stats().loaded_tokens;
  seen.read_bytes += rig.scheduler.stats().tiers.read_bytes;
  seen.accepted += rig.runner.accepted;
  seen.rejected += rig.runner.rejected;
  seen.device_positions += rig.runner.device_positions;
  seen.guessed += rig.runner.guessed;
  seen.encoded += rig.encoder.encoded;
  seen.masked += rig.runner.masked;
}

TEST_CASE("in random histories, every choice gets what it would get alone") {
  Scenario scenario;
  int histories = 100;
  SUBCASE("with full attention only") { histories = 400; }
  SUBCASE("with sliding windows") { scenario = {.windows = true}; }
  SUBCASE("with recurrent state") { scenario = {.state = true}; }
  SUBCASE("with windows and state") { scenario = {.windows = true, .state = true}; }
  SUBCASE("with those and constraints") { scenario = {true, true, true}; }
  SUBCASE("with drafts") { scenario = {.drafts = true}; }
  SUBCASE("with drafts and windows") { scenario = {.windows = true, .drafts = true}; }
  SUBCASE("with all of those") { scenario = {true, true, true, true}; }
  SUBCASE("with a host tier") { scenario = {.host_tier = true}; }
  SUBCASE("with a host tier and windows") { scenario = {.windows = true, .host_tier = true}; }
  SUBCASE("with a host tier and all else") { scenario = {true, true, true, true, true}; }
  SUBCASE("with images") { scenario = {.images = true}; }
  SUBCASE("with images, windows and a host tier") {
    scenario = {.windows = true, .host_tier = true, .images = true};
  }
  SUBCASE("with images and all but the disk") {
    scenario = {true, true, true, true, true, false, true};
  }
  SUBCASE("with a disk tier too") {
    scenario = {true, true, false, false, true, true};
    histories = 30;
  }
  Coverage seen;
  for (int seed = 0; seed < histories; ++seed) {
    CAPTURE(seed);
    play_history(seed, scenario, seen);
  }
  // The histories reach what they are meant to test.
  CHECK(seen.preemptions > histories * 5 / 2);
  CHECK(seen.cached_tokens > histories * 25);
  if (scenario.host_tier) CHECK(seen.loaded_tokens > histories * 5);
  if (scenario.images) CHECK(seen.encoded > histories * 5);
  if (scenario.disk_tier) CHECK(seen.read_bytes > 0);
  if (scenario.drafts)
    CHECK(std::min({seen.accepted, seen.rejected, seen.device_positions}) > histories * 5);
  if (scenario.drafts) CHECK(seen.guessed > histories);
  if (scenario.drafts && scenario.constraints) CHECK(seen.masked > histories);
}

}  // namespace
}  // namespace tessera::testing
