// Lookup, the choice of drafts and the cost model, and how they adapt in the scheduler.
#include <numeric>

#include "scheduler/speculation/cost_model.h"
#include "scheduler/speculation/lookup.h"
#include "tests/scheduler/rig.h"

namespace tessera::testing {
namespace {

using Tokens = std::vector<Token>;

void add(Lookup& lookup, const Tokens& tokens) {
  for (const Token token : tokens) lookup.add(token);
}

TEST_CASE("lookup continues the longest match, and the latest of equal ones") {
  Lookup lookup({}, Tokens{9, 1, 2, 3, 4, 5, 0, 8, 1, 2, 3, 6, 7, 0});
  CHECK(lookup.continuation(2).empty());
  SUBCASE("longest") {
    add(lookup, {9, 1, 2, 3});
    CHECK(lookup.continuation(2) == Tokens{4, 5});
  }
  SUBCASE("latest") {
    add(lookup, {1, 2, 3});
    CHECK(lookup.continuation(2) == Tokens{6, 7});
  }
}

TEST_CASE("lookup continues a loop past the end of the text") {
  CHECK(Lookup({}, Tokens{7, 1, 2, 1, 2, 1}).continuation(5) == Tokens{2, 1, 2, 1, 2});
}

TEST_CASE("lookup follows a prediction through replacements, insertions and deletions") {
  Lookup lookup(counting(100, 20), Tokens{1});
  CHECK(lookup.continuation(2) == Tokens{100, 101});
  add(lookup, {100, 7});
  CHECK(lookup.continuation(2) == Tokens{102, 103});
  add(lookup, {7, 8, 102, 103, 104});
  CHECK(lookup.continuation(2) == Tokens{105, 106});
  add(lookup, {115, 116, 117});
  CHECK(lookup.continuation(5) == Tokens{118, 119});
  add(lookup, {118, 119});
  CHECK(lookup.continuation(5).empty());
}

TEST_CASE("lookup finds matches in a text that has outgrown its first index") {
  Lookup lookup({}, counting(0, 10));
  add(lookup, counting(10, 5000));
  add(lookup, {4, 5, 6});
  CHECK(lookup.continuation(2) == Tokens{7, 8});
  add(lookup, {4000, 4001, 4002});
  CHECK(lookup.continuation(2) == Tokens{4003, 4004});
}

DraftOffer geometric(float chance, bool neural = false) {
  DraftOffer offer{.count = 7, .neural = neural};
  float alive = 1;
  for (float& survival : offer.survival) survival = alive *= chance;
  return offer;
}

TEST_CASE("drafts are taken while they add more tokens than time") {
  RunnerLimits limits{.max_drafts = 7};
  const auto plan = [&](const std::vector<DraftOffer>& offers, DraftCost cost, int rows = 32) {
    return plan_drafts(offers, rows, cost, limits).drafts;
  };
  using Drafts = std::vector<int>;
  // Rates of 1.5 / 1.1, 1.75 / 1.2, 1.875 / 1.3.
  CHECK(plan({geometric(0.5F)}, {.row = 0.1F}) == Drafts{2});
  CHECK(plan({geometric(0.5F)}, {.row = 0.6F}) == Drafts{0});
  CHECK(plan({geometric(0.5F)}, {.row = 0.1F, .drafter_step = 0.2F}) == Drafts{2});
  CHECK(plan({geometric(0.5F, true)}, {.row = 0.1F, .drafter_step = 0.2F}) == Drafts{1});
  CHECK(plan({geometric(0.1F), geometric(0.9F), {}}, {.row = 0.01F}, 5) == Drafts{0, 5, 0});

  limits.drafting.block_drafts = 7;  // Its one step is paid for by the first draft.
  CHECK(plan({geometric(0.5F, true)}, {.row = 0.1F, .drafter_step = 0.15F}) == Drafts{2});
  CHECK(plan({geometric(0.5F, true)}, {.row = 0.1F, .drafter_step = 0.7F}) == Drafts{0});

  limits.drafting.min_probability = 0.4F;
  CHECK(plan({geometric(0.5F)}, {.row = 0.1F}) == Drafts{1});
  limits.drafting = {.min_drafts = 3};
  CHECK(plan({geometric(0.5F)}, {.row = 0.1F}) == Drafts{0});
  limits.drafting = {.min_drafts = 7};
  CHECK(plan({geometric(0.01F), {}}, {.row = 1}) == Drafts{7, 0});
}

TEST_CASE("the cost model learns both costs through noise, stalls and a growing context") {
  const DraftCost truth{.row = 0.3F, .drafter_step = 0.2F};
  CostModel model({.row_cost = 0.05F, .step_cost = 0.05F});
  Dice dice(1);
  for (int i = 0; i < 400; ++i) {
    const int drafts = dice.between(0, 5);
    const int steps = dice.one_in(2) ? drafts : 0;
    const double noise = dice.one_in(100) ? 20 : 1 + dice.between(-20, 20) / 1000.0;
    model.add(TimedStep{1, drafts, steps, (0.01 + i * 1e-5) * truth.of(drafts, steps) * noise});
  }
  CHECK(model.cost(1).row == doctest::Approx(truth.row).epsilon(0.05));
  CHECK(model.cost(1).drafter_step == doctest::Approx(truth.drafter_step).epsilon(0.05));
  CHECK(model.cost(32).row < 0.05F);
}

RunnerLimits speculating(Drafting drafting) {
  RunnerLimits limits = kLimits;
  limits.max_drafts = 7;
  limits.drafting = drafting;
  limits.drafting.row_cost = limits.drafting.step_cost = 0.05F;
  return limits;
}

TEST_CASE("a drafter that is always wrong is all but given up, and taken up when it improves") {
  Rig rig(speculating({.lookup = true, .neural = true}));
  bool right = false;
  rig.runner.draft_is_right = [&] { return right; };
  const Client& client = rig.submit(counting(0, 10), 2000);
  rig.advance_until([&] { return client.replies[0].tokens.size() >= 1000; });
  CHECK(rig.runner.rejected < 100);
  right = true;
  rig.settle();
  CHECK(client.replies[0].accepted_tokens > 700);
  CHECK(client.replies[0].drafted_tokens == rig.runner.accepted + rig.runner.rejected);
  rig.finish();
}

TEST_CASE("a drafter of blocks is asked for no more than a block holds") {
  Rig rig(speculating({.neural = true, .min_drafts = 7, .block_drafts = 3}));
  rig.runner.draft_is_right = [] { return true; };
  const Client& client = rig.submit(counting(0, 10), 41);
  rig.settle();
  CHECK(client.replies[0].accepted_tokens == 30);
  rig.finish();
}

TEST_CASE("a wide batch takes up a drafter that failed an earlier request") {
  RunnerLimits limits = speculating({.neural = true});
  limits.slots = 16;
  Rig rig(limits);
  bool right = false;
  rig.runner.draft_is_right = [&] { return right; };
  rig.submit(counting(0, 10), 100);
  rig.finish();
  right = true;
  rig.submit({.prompts = {counting(0, 10)}, .choices = 16, .max_tokens = 400});
  rig.finish();
  CHECK(rig.runner.accepted > 16 * 100);
}

TEST_CASE("lookup drafts nothing for a new text, and long drafts for a predicted one") {
  Rig rig(speculating({.lookup = true}));
  Request request{.prompts = {counting(0, 10)}, .max_tokens = 800};
  const Client& plain = rig.submit(request);
  rig.settle();
  CHECK(plain.replies[0].drafted_tokens == 0);
  request.prediction = plain.replies[0].tokens;
  const Client& predicted = rig.submit(request);
  rig.settle();
  CHECK(predicted.replies[0].accepted_tokens > 650);
  const EngineStats stats = rig.scheduler.stats();
  CHECK(std::reduce(stats.accepted.begin(), stats.accepted.end()) ==
        predicted.replies[0].accepted_tokens);
  rig.finish();
}

// Allows one token, and in every eighth place any.
class Counting final : public Constraint {
 public:
  std::unique_ptr<Constraint> clone() const override { return std::make_unique<Counting>(*this); }
  void accept(Token /*token*/) override { ++next_; }

  void allow(std::span<uint32_t> mask) override {
    std::ranges::fill(mask, next_ % 8 == 0 ? ~0U : 0);
    mask[next_ / 32] |= 1U << next_ % 32;
  }

  Tokens forced(int most) override { return counting(next_, std::min(most, -next_ & 7)); }

 private:
  Token next_ = 0;
};

TEST_CASE("text that a grammar forces is drafted") {
  Rig rig(speculating({.lookup = true}));
  const Client& client =
      rig.submit({.prompts = {{5}}, .max_tokens = 160, .constraint = std::make_shared<Counting>()});
  rig.settle();
  CHECK(client.replies[0].accepted_tokens >= 100);
  rig.finish();
}

TEST_CASE("forced tokens that the model lacks are not drafted") {
  const auto origin = std::make_shared<GrammarMatcher::Origin>();
  origin->constraint = std::make_shared<Counting>();
  GrammarMatcher matcher(origin, 4, kMaxDrafts);
  matcher.advance(0);
  matcher.work();
  CHECK(matcher.forced() == Tokens{1, 2, 3});
}

}  // namespace
}  // namespace tessera::testing
