// Choosing a token from Qwen3's vocabulary, under the settings that clients send.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/ops/op_bench.h"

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
    {"top_k 20, top_p 0.95", {.temperature = 0.6F, .top_k = 20, .top_p = 0.95F}},
    {"the defaults", {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F}},
    {"greedy, 5 logprobs", {.logprobs = 5}},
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

}  // namespace

void bench_sampling(OpBench& bench) {
  Device& device = bench.device();
  for (const int rows : {1, 32}) {
    const size_t row_bytes = sizeof(float) * kVocab;
    const Buffer memory = device.allocate(rows * row_bytes);
    const Tensor logits{static_cast<float*>(memory.get()), rows, kVocab};
    const Buffer settings = device.allocate(sizeof(SampleRow) * rows);
    const Buffer results = device.allocate(sizeof(SampleResult) * rows);
    for (const auto& [name, params] : kSettings) {
      for (ptrdiff_t i = 0; i < rows; ++i)
        device.upload(logits.data + i * kVocab, zipf_logits(bench.random()).data(), row_bytes);
      device.upload(settings.get(), std::vector(rows, SampleRow{params}).data(),
                    sizeof(SampleRow) * rows);
      bench.report(fmt::format("{}, {} x {}", name, rows, kVocab),
                   {.bytes = static_cast<double>(rows * row_bytes)}, 4, true, [&](size_t) {
                     device.run(SampleOp{logits, static_cast<const SampleRow*>(settings.get()),
                                         static_cast<SampleResult*>(results.get())});
                   });
    }
  }
}

}  // namespace tessera::op_bench
