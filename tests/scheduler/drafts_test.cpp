// Drafts of every source, through the engine and a real runner.
#include <doctest/doctest.h>

#include <numeric>
#include <random>

#include "runtime/load.h"
#include "runtime/warm_up.h"
#include "scheduler/engine.h"
#include "tests/models/tiny_gemma4.h"
#include "tests/models/tiny_qwen35.h"
#include "tests/scheduler/replies.h"

namespace tessera::test {
namespace {

using Tokens = std::vector<Token>;

constexpr int kReplyTokens = 150;  // Past a page's edge, a checkpoint and several windows.

struct Outputs {
  std::vector<Tokens> replies;
  std::vector<std::vector<float>> logprobs;
  int64_t steps = 0, drafted = 0, accepted = 0;
};

std::vector<Request> requests(float temperature) {
  const Sampling sampling{{.temperature = temperature,
                           .top_k = 20,
                           .repeat_penalty = 3,
                           .repeat_last_n = 4,
                           .presence_penalty = 1,
                           .frequency_penalty = 0.5F,
                           .seed = 7,
                           .logprobs = 0}};
  std::vector<Request> all;
  for (const Tokens& prompt : {Tokens(5, 3), Tokens(70, 4), Tokens(61, 5)})
    all.push_back({.prompts = {prompt}, .sampling = sampling, .max_tokens = kReplyTokens});
  return all;
}

// The KV cache holds about two of the three sequences.
Outputs generate(const ModelFiles& files, RunnerOptions options, const std::vector<Request>& all) {
  options.threads = 1;
  options.pool_tokens = 512;
  options.slots = 3;
  options.step_tokens = 64;
  options.pad_on_cpu = true;
  const LoadedModel model = load_model(files, options);
  Engine engine(*model.runner);
  std::vector<Stream> streams;
  streams.reserve(all.size());
  for (const Request& request : all) streams.push_back(engine.submit(request));
  Outputs out;
  for (Stream& stream : streams) {
    Tokens& reply = out.replies.emplace_back();
    std::vector<float>& logprobs = out.logprobs.emplace_back();
    while (!stream.done()) {
      for (const Update& update : stream.wait(std::chrono::seconds(1))) {
        if (!update.token) continue;
        reply.push_back(update.token->token);
        logprobs.push_back(update.token->logprob);
      }
    }
    REQUIRE_MESSAGE(reply.size() == kReplyTokens, engine.failure());
  }
  const EngineStats stats = engine.stats();
  out.steps = stats.steps;
  out.drafted = std::reduce(stats.drafted.begin(), stats.drafted.end());
  out.accepted = std::reduce(stats.accepted.begin(), stats.accepted.end());
  return out;
}

std::vector<std::string> machines() {
  std::vector<std::string> all = device_names();
  all.emplace_back("cpu,cpu");
  return all;
}

void check_same(const Outputs& drafted, const Outputs& plain) {
  CHECK(drafted.replies == plain.replies);
  CHECK(drafted.logprobs == plain.logprobs);
}

SpeculationOptions fixed(int drafts, SpeculationOptions options) {
  options.max_drafts = options.min_drafts = drafts;
  return options;
}

void check_predictions(const ModelFiles& files, std::vector<Request> all) {
  for (const std::string& devices : machines()) {
    CAPTURE(devices);
    const Outputs plain = generate(files, {.device = devices}, all);
    std::mt19937 random(1);
    for (size_t i = 0; i < all.size(); ++i) {
      all[i].prediction = plain.replies[i];
      for (Token& token : all[i].prediction) token ^= random() % 6 == 0 ? 1 : 0;
    }
    const Outputs drafted =
        generate(files, {.device = devices, .speculation = fixed(4, {.lookup = true})}, all);
    check_same(drafted, plain);
    CHECK(drafted.accepted > 3 * kReplyTokens / 2);
    CHECK(drafted.accepted < drafted.drafted);
  }
}

TEST_CASE("drafts from a prediction change no token and no logprob") {
  check_predictions(TinyModel().save(), requests(1));
  check_predictions(TinyGemma().save(), requests(1));
  check_predictions(TinyQwen35().save(), requests(1));
}

TEST_CASE("drafts are verified under a constraint's masks") {
  std::vector<Request> all = requests(1);
  for (const int i : {0, 1}) {
    const auto constraint = std::make_shared<testing::FakeConstraint>(TinyModel::kVocab);
    constraint->free_run = 9 * i;
    all[i].constraint = constraint;
  }
  check_predictions(TinyQwen35().save(), all);
}

// Without a cut, a high temperature leaves the draw to the noise, which the drafter shares.
TEST_CASE("an MTP head changes no token and no logprob") {
  const ModelFiles files = TinyQwen35().save();
  std::vector<Request> all = requests(8);
  for (Request& request : all) request.sampling.top_k = 0;
  all.front().constraint = std::make_shared<testing::FakeConstraint>(TinyModel::kVocab);
  for (const std::string& devices : machines()) {
    CAPTURE(devices);
    const Outputs plain = generate(files, {.device = devices}, all);
    const Outputs drafted =
        generate(files, {.device = devices, .speculation = fixed(3, {.neural = true})}, all);
    check_same(drafted, plain);
    CHECK(drafted.accepted > kReplyTokens);
    CHECK(drafted.accepted < drafted.drafted);
    check_same(
        generate(files, {.device = devices, .speculation = {.lookup = true, .neural = true}}, all),
        plain);
  }
}

void check_drafts_for_itself(const TinyModel& model) {
  const auto files = std::make_shared<ModelFiles>(model.save());
  for (const std::string& devices : machines()) {
    CAPTURE(devices);
    const Outputs drafted = generate(
        *files, {.device = devices, .speculation = fixed(5, {.neural = true, .files = files})},
        requests(1));
    const Outputs plain = generate(*files, {.device = devices}, requests(1));
    check_same(drafted, plain);
    CHECK(drafted.accepted == drafted.drafted);
    CHECK(drafted.steps < plain.steps / 2);
  }
}

TEST_CASE("a model that drafts for itself has every draft accepted") {
  check_drafts_for_itself(TinyModel());
  check_drafts_for_itself(TinyGemma());
  check_drafts_for_itself(TinyQwen35());
}

TEST_CASE("the warm-up is valid for any number of slots and drafts") {
  const ModelFiles files = TinyQwen35().save();
  for (const auto& [slots, drafts] : {std::pair{1, 1}, {1, 8}, {2, 1}, {2, 15}, {9, 1}, {9, 2}}) {
    for (const bool neural : {false, true}) {
      const SpeculationOptions speculation{
          .lookup = true, .neural = neural, .max_drafts = drafts, .frequent_tokens = 128};
      const LoadedModel model = load_model(files, {.device = "cpu",
                                                   .threads = 1,
                                                   .pool_tokens = 64,
                                                   .slots = slots,
                                                   .speculation = speculation,
                                                   .pad_on_cpu = true});
      CHECK_NOTHROW(warm_up(*model.runner, true));
    }
  }
}

TEST_CASE("a drafter leaves out rare tokens, but only for replies that do") {
  const auto files = std::make_shared<ModelFiles>(TinyModel().save());
  const SpeculationOptions options{.neural = true, .files = files, .frequent_tokens = 128};
  for (const bool rare : {false, true}) {
    std::vector<Request> all = requests(1);
    for (Request& request : all)
      for (Token token = 128; token < TinyModel::kVocab; ++token)
        request.sampling.bias.emplace_back(token, rare ? 100 : -100);
    for (const std::string& devices : device_names()) {
      const Outputs drafted =
          generate(*files, {.device = devices, .speculation = fixed(3, options)}, all);
      check_same(drafted, generate(*files, {.device = devices}, all));
      // A reply's first drafts come before it has shown its kind.
      CHECK(drafted.drafted - drafted.accepted <= (rare ? 3 * 2 * 3 : 0));
    }
  }
}

TEST_CASE("a draft model may keep windows or state that its target does not, and pad its tokens") {
  const ModelFiles files = TinyModel().save();
  const auto check = [&](TinyModel& drafter, int vocab) {
    for (auto& [name, shape] : drafter.shapes)
      if (shape.front() == TinyModel::kVocab) shape.front() = vocab;
    const SpeculationOptions options{.neural = true,
                                     .files = std::make_shared<ModelFiles>(drafter.save())};
    std::vector<Request> all = requests(8);
    for (Request& request : all) request.sampling.top_k = 0;
    for (const std::string& devices : device_names()) {
      const Outputs drafted =
          generate(files, {.device = devices, .speculation = fixed(2, options)}, all);
      check_same(drafted, generate(files, {.device = devices}, all));
      CHECK(drafted.accepted > kReplyTokens / 2);
    }
  };
  TinyGemma windowed;
  check(windowed, TinyModel::kVocab - 8);
  TinyQwen35 recurrent;
  check(recurrent, TinyModel::kVocab + 8);
}

}  // namespace
}  // namespace tessera::test
