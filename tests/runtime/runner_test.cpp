// Properties of the runner, on every device that is here.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "runtime/load.h"
#include "tests/models/tiny_deepseek4.h"
#include "tests/models/tiny_gemma4.h"
#include "tests/models/tiny_model.h"

namespace tessera::test {
namespace {

using Tokens = std::vector<Token>;
using Samples = std::vector<SampleResult>;

constexpr int kSlots = 3;
constexpr int kPagesPerSlot = 6;
constexpr int kWhole = kPagesPerSlot * kPageTokens;

// Prefill and decode round their activations differently. A wrong row, position or
// page moves this model's logprobs by about 1.
constexpr float kRounding = 0.05F;

Tokens random_tokens(int count, unsigned seed) {
  std::mt19937 random(seed);
  Tokens tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % TinyModel::kVocab);
  return tokens;
}

template <typename Field>
std::vector<Field> each(const Samples& samples, Field SampleResult::* field) {
  std::vector<Field> values;
  values.reserve(samples.size());
  for (const SampleResult& sample : samples) values.push_back(sample.*field);
  return values;
}

Tokens tokens_of(const Samples& samples) { return each(samples, &SampleResult::token); }

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void check_close(std::span<const SampleResult> a, std::span<const SampleResult> b) {
  REQUIRE(a.size() == b.size());
  for (size_t i = 0; i < a.size(); ++i) {
    CHECK(a[i].token == b[i].token);
    CHECK(std::abs(a[i].logprob - b[i].logprob) < kRounding);
  }
}

void check_same(const Samples& a, const Samples& b) {
  CHECK(tokens_of(a) == tokens_of(b));
  CHECK(each(a, &SampleResult::logprob) == each(b, &SampleResult::logprob));
}

// Gives each slot its own scattered pages, and drives whole sequences through a runner.
class Driver {
 public:
  explicit Driver(const std::string& device)
      : runner_(load_model(TinyModel().save(), {.device = device,
                                                .threads = 2,
                                                .pool_tokens = kSlots * kWhole,
                                                .slots = kSlots,
                                                .step_tokens = kWhole})
                    .runner),
        pages_(size_t{kSlots} * kPagesPerSlot) {
    std::iota(pages_.begin(), pages_.end(), 0);
    std::ranges::shuffle(pages_, std::mt19937(2));
  }

  Runner& runner() { return *runner_; }

  StepSpan span(int slot, int position, std::span<const Token> tokens, bool sample) const {
    const int last = position + std::max(1, static_cast<int>(tokens.size())) - 1;
    const auto pages =
        std::span(pages_).subspan(size_t{kPagesPerSlot} * slot, last / kPageTokens + 1);
    return {.slot = slot,
            .position = position,
            .tokens = tokens,
            .pages = pages,
            .sample = sample,
            .phase = tokens.empty() ? Phase::kDecode : Phase::kPrefill};
  }

  StepResult run(const std::vector<StepSpan>& spans) {
    runner_->launch(spans);
    return runner_->collect();
  }

  // The logprob of every token but the first.
  Samples score(std::span<const Token> text, size_t chunk = kWhole) {
    runner_->start(0, {}, {});
    Samples scores;
    for (size_t at = 0; at + 1 < text.size(); at += chunk) {
      const size_t count = std::min(chunk, text.size() - 1 - at);
      StepSpan next = span(0, static_cast<int>(at), text.subspan(at, count), false);
      next.score = text.subspan(at + 1, count);
      next.scoring = true;
      std::ranges::copy(run({next}).samples, std::back_inserter(scores));
    }
    return scores;
  }

  // With two steps in flight, so that each token can only have come from the device.
  Samples generate(int slot, const Tokens& prompt, int count, const Sampling& sampling,
                   const Tokens& generated = {}) {
    const Tokens known = joined(prompt, generated);
    runner_->start(slot, sampling, {known, prompt.size()});
    StepSpan next = span(slot, 0, prompt, generated.empty());
    for (std::span<const Token> rest = generated; !rest.empty();
         rest = rest.subspan(next.tokens.size())) {
      run({next});
      const size_t rows = std::min<size_t>(rest.size(), runner_->limits().decode_rows());
      next = span(slot, static_cast<int>(known.size() - rest.size()), rest.first(rows),
                  rows == rest.size());
      next.phase = Phase::kDecode;
    }
    runner_->launch({&next, 1});
    Samples reply;
    for (int i = 0; i < count; ++i) {
      if (i + 1 < count)
        runner_->launch(std::vector{span(slot, static_cast<int>(known.size()) + i, {}, true)});
      reply.push_back(runner_->collect().samples.at(0));
    }
    return reply;
  }

 private:
  std::unique_ptr<Runner> runner_;
  std::vector<int32_t> pages_;
};

template <typename Test>
void on_each_device(const Test& test) {
  for (const std::string& device : device_names()) {
    INFO(device);
    Driver driver(device);
    test(driver);
  }
}

TEST_CASE(
    "chunking changes no bit of a prompt's scores, or only by rounding if it is not aligned") {
  on_each_device([](Driver& driver) {
    const Tokens text = random_tokens(322, 1);  // Several tiles of logits, and one row more.
    const Samples whole = driver.score(text);
    CHECK(tokens_of(whole) == Tokens(text.begin() + 1, text.end()));
    const std::vector<float> logprobs = each(whole, &SampleResult::logprob);
    CHECK(std::ranges::max(logprobs) - std::ranges::min(logprobs) > 3);
    for (const size_t chunk : {32, 64, 160, 288}) check_same(driver.score(text, chunk), whole);
    for (const size_t chunk : {1, 7, 65, 200}) check_close(driver.score(text, chunk), whole);
  });
}

TEST_CASE("tokens fed back on the device get the logprobs that scoring gives them") {
  on_each_device([](Driver& driver) {
    const Tokens prompt = random_tokens(50, 2);
    const Samples reply =
        driver.generate(2, prompt, 40, {{.temperature = 1, .seed = 5, .logprobs = 0}});
    const Samples scores = driver.score(joined(prompt, tokens_of(reply)));
    check_close(reply, std::span(scores).last(reply.size()));
  });
}

TEST_CASE("a mixed step gives each span what it would get alone") {
  on_each_device([](Driver& driver) {
    const Tokens texts[kSlots] = {random_tokens(70, 3), random_tokens(9, 4), random_tokens(97, 5)};
    const Sampling sampling{{.logprobs = 0}};
    for (int slot = 0; slot < kSlots; ++slot) driver.runner().start(slot, sampling, {});

    const std::span<const Token> longest = texts[2];
    const Samples first =
        driver.run({driver.span(2, 0, longest.first(32), false), driver.span(0, 0, texts[0], true)})
            .samples;
    StepSpan scored = driver.span(1, 0, texts[1], true);
    scored.score = std::span(texts[1]).subspan(1);
    scored.scoring = true;
    const Samples second = driver
                               .run({driver.span(0, 70, {}, true),
                                     driver.span(2, 32, longest.subspan(32, 64), false), scored})
                               .samples;
    const Samples third = driver
                              .run({driver.span(1, 9, {}, true), driver.span(0, 71, {}, true),
                                    driver.span(2, 96, longest.last(1), true)})
                              .samples;
    REQUIRE(first.size() == 1);
    REQUIRE(second.size() == 10);
    REQUIRE(third.size() == 3);

    check_same({first[0], second[0], third[1]}, driver.generate(0, texts[0], 3, sampling));
    check_same({second.begin() + 1, second.end()},
               driver.score(joined(texts[1], {second.back().token})));
    check_same({third[0]}, driver.generate(0, texts[1], 1, sampling, {second.back().token}));
    check_same({third[2]}, driver.generate(0, texts[2], 1, sampling));
  });
}

// The logits as 12 of 16 slots decode a few tokens, `count` in a step, and then as all do.
std::vector<float> logits_after_decoding(const ModelFiles& files, RunnerOptions options,
                                         int count) {
  options.threads = 1;
  options.slots = 16;
  options.pool_tokens = options.slots * kPageTokens;
  const auto runner = load_model(files, options).runner;
  const Tokens text = random_tokens(40, 12);
  std::vector<int32_t> pages(options.slots);
  std::iota(pages.begin(), pages.end(), 0);
  std::vector<StepSpan> spans;
  for (int slot = 0; slot < options.slots; ++slot) {
    runner->start(slot, {}, {});
    const auto own = std::span(pages).subspan(slot, 1);
    spans.push_back({.slot = slot,
                     .tokens = std::span(text).subspan(slot, 5),
                     .pages = own,
                     .sample = true,
                     .keep_logits = true,
                     .window_pages = own});
  }
  std::vector<float> logits;
  const auto run = [&](std::span<StepSpan> step) {
    runner->launch(step);
    std::ranges::copy(runner->collect().logits, std::back_inserter(logits));
    for (StepSpan& span : step) {
      span.position += std::max(static_cast<int>(span.tokens.size()), 1);
      span.tokens = {};
      span.phase = Phase::kDecode;
    }
  };
  run(spans);
  constexpr int kDecoding = 12;
  for (int step = 0; step < 3; ++step)
    for (int first = 0; first < kDecoding; first += count)
      run(std::span(spans).subspan(first, count));
  run(spans);
  return logits;
}

TEST_CASE("the idle rows that pad a decode pass change nothing, in it or in other slots") {
  const auto check = [](const ModelFiles& files) {
    for (const std::string& device : device_names()) {
      for (const std::string& devices : {device, fmt::format("{0},{0}", device)}) {
        CAPTURE(devices);
        RunnerOptions options{.device = devices, .pad_on_cpu = true};
        if (devices != device) options.shares = {1, 1};
        CHECK((logits_after_decoding(files, options, 12) ==
               logits_after_decoding(files, options, 4)));
      }
    }
  };
  check(TinyGemma().save());
  check(TinyDeepSeek().save());
}

TEST_CASE("a request gives the same bits every time, in any slot") {
  on_each_device([](Driver& driver) {
    const Tokens prompt = random_tokens(100, 6);
    const Sampling greedy{{.temperature = 0, .logprobs = 0}};
    const Samples first = driver.generate(0, prompt, 40, greedy);
    for (int slot = 0; slot < kSlots; ++slot) {
      check_same(driver.generate(slot, prompt, 40, greedy), first);
    }
  });
}

TEST_CASE("pre-emption changes neither a seeded reply nor its penalties") {
  on_each_device([](Driver& driver) {
    const Tokens prompt = random_tokens(20, 7);
    const Sampling no_repeats{
        {.temperature = 20, .presence_penalty = 1e4, .seed = 9, .logprobs = 0}};
    const Samples whole = driver.generate(0, prompt, 100, no_repeats);
    const Tokens tokens = tokens_of(whole);
    CHECK(std::set(tokens.begin(), tokens.end()).size() == tokens.size());
    const Tokens before(tokens.begin(), tokens.begin() + 80);
    check_same(driver.generate(1, prompt, 20, no_repeats, before),
               {whole.begin() + 80, whole.end()});
    check_same(driver.generate(0, prompt, 100, no_repeats), whole);
  });
}

TEST_CASE("the repeat penalty covers the last tokens of prompt and reply, across a pre-emption") {
  on_each_device([](Driver& driver) {
    // Tokens 0 to 5 are far ahead, in that order, and each drops out while it is penalised.
    Sampling sampling{{.temperature = 0, .repeat_penalty = 1e4}};
    for (Token token = 0; token < 6; ++token) sampling.bias.emplace_back(token, 900 - 100 * token);
    const Tokens prompt = {0, 9, 1};
    CHECK(tokens_of(driver.generate(0, prompt, 4, sampling)) == Tokens{2, 3, 4, 5});
    sampling.repeat_last_n = 3;
    CHECK(tokens_of(driver.generate(0, prompt, 6, sampling)) == Tokens{2, 0, 3, 1, 2, 0});
    CHECK(tokens_of(driver.generate(1, prompt, 4, sampling, {2, 0})) == Tokens{3, 1, 2, 0});
    sampling.repeat_last_n = 0;
    CHECK(tokens_of(driver.generate(0, prompt, 2, sampling)) == Tokens{0, 0});
  });
}

TEST_CASE("a bias holds for its own sequence, and not for the slot's next") {
  on_each_device([](Driver& driver) {
    const Tokens prompt = random_tokens(5, 8);
    const Tokens plain = tokens_of(driver.generate(0, prompt, 4, {{.temperature = 0}}));
    CHECK(tokens_of(driver.generate(0, prompt, 4, {{.temperature = 1}, {{17, 100}}})) ==
          Tokens(4, 17));
    const Sampling banned{{.temperature = 0},
                          {{plain[0], -std::numeric_limits<float>::infinity()}}};
    const Samples second_best = driver.generate(0, prompt, 1, banned);
    const Samples ranked = driver.generate(0, prompt, 1, {{.temperature = 0, .logprobs = 2}});
    CHECK(ranked[0].token == plain[0]);
    CHECK(second_best[0].token == ranked[0].top[1].token);
  });
}

TEST_CASE("deferred logits outlast other steps, and are sampled under their mask") {
  on_each_device([](Driver& driver) {
    const Tokens prompt = random_tokens(30, 11);
    const Sampling greedy{{.temperature = 0, .logprobs = 3}};
    const SampleResult ranked = driver.generate(0, prompt, 1, greedy).front();
    const auto all_but = [&](int likeliest) {
      std::vector<uint32_t> mask(mask_words(TinyModel::kVocab), ~0U);
      for (const auto [token, logprob] : std::span(ranked.top).first(likeliest))
        mask[token / 32] &= ~(1U << token % 32);
      return mask;
    };
    std::vector<StepSpan> spans;
    for (int slot = 0; slot < kSlots; ++slot) {
      driver.runner().start(slot, greedy, {});
      spans.push_back(driver.span(slot, 0, prompt, true));
      spans.back().defer = slot != 1;
    }
    CHECK(tokens_of(driver.run(spans).samples) == Tokens{ranked.token});
    driver.run({driver.span(1, 30, {}, true)});

    driver.runner().sample_deferred(
        std::vector<DeferredSample>{{2, 30, all_but(2)}, {0, 30, all_but(1)}});
    driver.runner().launch(std::vector{driver.span(2, 30, {}, true)});
    CHECK(tokens_of(driver.runner().collect().samples) ==
          Tokens{ranked.top[2].token, ranked.top[1].token});
    const Samples next = driver.runner().collect().samples;
    check_same(next, driver.generate(0, prompt, 1, greedy, {ranked.top[2].token}));
  });
}

TEST_CASE("kept logits are those that were scored or sampled") {
  on_each_device([](Driver& driver) {
    const Tokens text = random_tokens(300, 10);  // More rows than have logits at once.
    StepSpan prompt = driver.span(0, 0, text, true);
    prompt.score = std::span(text).subspan(1);
    prompt.scoring = true;
    driver.runner().start(0, {{.logprobs = 0}}, {});
    for (StepSpan span : {prompt, driver.span(0, 300, {}, true)}) {
      span.keep_logits = true;
      const StepResult step = driver.run({span});
      REQUIRE(step.logits.size() == step.samples.size() * TinyModel::kVocab);
      std::span<const float> rest = step.logits;
      for (const SampleResult& sample : step.samples) {
        double sum = 0;
        for (const float logit : rest.first(TinyModel::kVocab)) sum += std::exp(logit);
        CHECK(std::abs(rest[sample.token] - std::log(sum) - sample.logprob) < 1e-4);
        rest = rest.subspan(TinyModel::kVocab);
      }
    }
    CHECK(driver.run({prompt}).logits.empty());
  });
}

TEST_CASE("the last layer does not attend in a step that needs no logits") {
  on_each_device([](Driver& driver) {
    const Tokens prompt = random_tokens(200, 9);
    driver.runner().start(0, {}, {});
    const TileCounts one_layer = driver.run({driver.span(0, 0, prompt, false)}).tiles;
    CHECK(one_layer.visited > 0);
    CHECK(driver.run({driver.span(0, 0, prompt, true)}).tiles.visited == 2 * one_layer.visited);
  });
}

TEST_CASE("a step that would reach outside the device's memory is never launched") {
  Driver driver("cpu");
  const Tokens unknown = {TinyModel::kVocab};
  const Tokens pair = {1, 2};
  StepSpan short_of_pages = driver.span(0, 0, pair, true);
  short_of_pages.position = kPageTokens - 1;
  CHECK_THROWS_AS(driver.run({driver.span(0, 0, unknown, true)}), std::logic_error);
  CHECK_THROWS_AS(driver.run({short_of_pages}), std::logic_error);
  CHECK_THROWS_AS(driver.run({driver.span(0, 0, pair, true), driver.span(1, 0, {}, true)}),
                  std::logic_error);
  CHECK_THROWS_AS(driver.runner().collect(), std::logic_error);
  CHECK(driver.run({driver.span(0, 0, pair, true)}).samples.size() == 1);
}

}  // namespace
}  // namespace tessera::test
