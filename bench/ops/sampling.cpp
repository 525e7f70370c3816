// Choosing a token from Qwen3's vocabulary, under the settings that clients send.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/ops/op_bench.h"
#include "kernels/sampling/filters.h"

namespace tessera::op_bench {
namespace {

constexpr int kVocab = 151'936;

struct Setting {
  const char* name;
  SamplingParams params;
};

constexpr Setting kSettings[] = {
    {"greedy", {}},
    {"temperature 1", {.temperature = 1}},
    {"top_p 0.95", {.temperature = 1, .top_p = 0.95F}},
    {"top_p 0.5", {.temperature = 1, .top_p = 0.5F}},
    {"min_p 0.05", {.temperature = 1, .min_p = 0.05F}},
    {"top_k 1000, top_p 0.95", {.temperature = 1, .top_k = 1000, .top_p = 0.95F}},
    {"top_k 20, top_p 0.95", {.temperature = 0.6F, .top_k = 20, .top_p = 0.95F}},
    {"the defaults", {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F}},
    {"greedy, 5 logprobs", {.logprobs = 5}},
    {"greedy, 20 logprobs", {.logprobs = 20}},
    {"top_k 40, top_n_sigma 1", {.temperature = 1, .top_k = 40, .top_n_sigma = 1}},
    {"top_k 40, typical_p 0.9", {.temperature = 1, .top_k = 40, .typical_p = 0.9F}},
    {"top_k 40, top_p 0.95, XTC",
     {.temperature = 1, .top_k = 40, .top_p = 0.95F, .xtc_probability = 1}},
    {"top_k 40, DRY of 64", {.temperature = 1, .top_k = 40, .dry = {.multiplier = 0.8F}}},
    {"top_n_sigma 1", {.temperature = 1, .top_n_sigma = 1}},
    {"typical_p 0.9", {.temperature = 1, .typical_p = 0.9F}},
    {"min_p 0.02, XTC", {.temperature = 1, .min_p = 0.02F, .xtc_probability = 1}},
    {"top_p 0.95, DRY of 65536",
     {.temperature = 1, .top_p = 0.95F, .dry = {.multiplier = 0.8F, .last_n = kMaxDryTokens}}},
};

// As in language, a token's probability falls with a power of its rank.
std::vector<float> zipf_logits(std::mt19937& random) {
  constexpr float kPower = 1.6F;
  std::vector<float> logits(kVocab);
  for (int rank = 0; rank < kVocab; ++rank)
    logits[rank] = 20 - kPower * std::log(static_cast<float>(rank + 1));
  std::ranges::shuffle(logits, random);
  return logits;
}

// As a model with random weights gives them: top_p keeps most of the vocabulary.
std::vector<float> flat_logits(std::mt19937& random) {
  std::vector<float> logits(kVocab);
  std::normal_distribution<float> normal;
  for (float& logit : logits) logit = normal(random);
  return logits;
}

// Of few tokens, so that most positions start a short repetition.
Buffer repetitive_history(OpBench& bench) {
  std::vector<Token> tokens(kMaxDryTokens);
  for (Token& token : tokens) token = static_cast<Token>(bench.random()() % 16);
  Buffer history = bench.device().allocate(sizeof(Token) * tokens.size());
  bench.device().upload(history.get(), tokens.data(), sizeof(Token) * tokens.size());
  return history;
}

void bench_rows(OpBench& bench, int rows, bool flat) {
  Device& device = bench.device();
  const size_t row_bytes = sizeof(float) * kVocab;
  const Buffer memory = device.allocate(rows * row_bytes);
  const Tensor logits{static_cast<float*>(memory.get()), rows, kVocab};
  // Each call has other seeds, as the time of top_p depends on what is drawn.
  constexpr int kCalls = 16;
  std::vector<SampleRow> seeded(static_cast<size_t>(kCalls) * rows);
  const Buffer settings = device.allocate(sizeof(SampleRow) * seeded.size());
  const Buffer results = device.allocate(sizeof(SampleResult) * rows);
  const Buffer history = repetitive_history(bench);
  for (const auto& [name, params] : kSettings) {
    const std::vector<float> row = (flat ? flat_logits : zipf_logits)(bench.random());
    for (ptrdiff_t i = 0; i < rows; ++i)
      device.upload(logits.data + i * kVocab, row.data(), row_bytes);
    for (SampleRow& setting : seeded) {
      setting = {params};
      setting.seed = bench.random()();
      setting.draw = kMaxDryTokens;
      if (params.dry.multiplier > 0) setting.history = static_cast<Token*>(history.get());
    }
    device.upload(settings.get(), seeded.data(), sizeof(SampleRow) * seeded.size());
    bench.report(fmt::format("{}, {} x {}{}", name, rows, kVocab, flat ? ", flat" : ""),
                 {.bytes = static_cast<double>(rows * row_bytes)}, kCalls, true, [&](size_t call) {
                   const auto* own =
                       static_cast<const SampleRow*>(settings.get()) + call % kCalls * rows;
                   device.run(SampleOp{logits, own, static_cast<SampleResult*>(results.get()),
                                       has_filters(seeded[0])});
                 });
  }
}

}  // namespace

void bench_sampling(OpBench& bench) {
  for (const int rows : {1, 32, 128})
    for (const bool flat : {false, true}) bench_rows(bench, rows, flat);
}

}  // namespace tessera::op_bench
