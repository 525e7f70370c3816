// bench-ops' attention, at the shapes of Qwen3-8B, Qwen3.8-27B, Gemma 4 and DeepSeek-V4-Flash.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bench/ops/op_bench.h"

namespace tessera::op_bench {
namespace {

size_t page_bytes(HeadShape shape, TensorType type) {
  return static_cast<size_t>(shape.kv_heads) * cache_block_bytes(type, shape.size);
}

// The last `tokens` of each sequence's `length`, in shuffled pages.
void attention(OpBench& bench, HeadShape shape, int sequences, int tokens, int length) {
  Device& device = bench.device();
  const int pages_each = pages_for(length);
  std::vector<int32_t> pages(static_cast<size_t>(sequences) * pages_each);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, bench.random());
  std::vector<BatchSpan> spans;
  spans.reserve(sequences);
  for (size_t first = 0; first < pages.size(); first += pages_each) {
    const auto own = std::span(pages).subspan(first, pages_each);
    spans.push_back({0, length, own, own});
  }

  const int rows = sequences * length;
  const int width = (shape.heads + 2 * shape.kv_heads) * shape.size;
  const size_t key_bytes = pages.size() * page_bytes(shape, bench.runner().key_type);
  const size_t value_bytes = pages.size() * page_bytes(shape, bench.runner().value_type);
  const auto batch = device.create_batch(shape, {rows, sequences, length});
  const Buffer qkv = bench.random_floats(static_cast<size_t>(rows) * width);
  const Buffer frequencies = bench.random_floats(shape.size);
  const Buffer in = device.allocate(device.activation_bytes(rows, shape.heads * shape.size));
  const Buffer out = device.allocate(device.activation_bytes(rows, shape.heads * shape.size));
  Activations queries{in.get(), 0, shape.heads * shape.size};
  const auto fill = [&](KvLayer cache) {
    device.run(RopeCacheOp{Tensor{static_cast<float*>(qkv.get()), queries.rows, width},
                           {.frequencies = static_cast<const float*>(frequencies.get())},
                           *batch,
                           cache,
                           queries});
  };

  std::vector<Buffer> arrays;
  std::vector<KvLayer> caches(kUncachedBytes / (key_bytes + value_bytes) + 1);
  device.set_phase(Phase::kPrefill);
  batch->assign(spans);
  queries.rows = rows;
  for (KvLayer& cache : caches) {
    const auto array = [&](size_t bytes) {
      return arrays.emplace_back(device.allocate(bytes)).get();
    };
    fill(cache = {array(key_bytes), array(value_bytes), static_cast<int>(pages.size()),
                  bench.runner().key_type, bench.runner().value_type});
  }
  for (BatchSpan& span : spans) span = {length - tokens, tokens, span.pages, span.pages};
  device.set_phase(tokens == 1 ? Phase::kDecode : Phase::kPrefill);
  batch->assign(spans);
  queries.rows = sequences * tokens;
  fill(caches.front());

  double pairs = 0;
  for (int position = length - tokens; position < length; ++position)
    pairs += sequences * (position + 0.5 - first_key(position, shape.window));
  const double read = 1 - static_cast<double>(first_key(length - tokens, shape.window)) / length;
  bench.report(
      fmt::format("attention d{} {}/{}{}, {} x {} of {}", shape.size, shape.heads, shape.kv_heads,
                  shape.window > 0 ? fmt::format(" w{}", shape.window) : "", sequences, tokens,
                  length),
      {4 * pairs * shape.heads * shape.size, read * static_cast<double>(key_bytes + value_bytes)},
      caches.size(), tokens == 1, [&](size_t copy) {
        device.run(AttentionOp{queries,
                               {1 / std::sqrt(static_cast<float>(shape.size))},
                               *batch,
                               caches[copy],
                               {out.get(), queries.rows, queries.cols}});
      });
}

// One sequence's last tokens, each over a window of 128 and 512 rows of its own choice.
void selected(OpBench& bench, int tokens, int length) {
  constexpr HeadShape kShape{.heads = 64, .kv_heads = 1, .size = 512, .window = 128};
  constexpr int kRatio = 4, kChosen = 512, kWidth = kShape.heads * kShape.size;
  Device& device = bench.device();
  std::vector<int32_t> pages(length / kPageTokens);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, bench.random());
  const auto batch = device.create_batch(kShape, {length, 1, length});
  const Buffer keys = device.allocate(pages.size() * page_bytes(kShape, TensorType::F16));
  const Buffer values = device.allocate(pages.size() * page_bytes(kShape, TensorType::F16));
  const auto count = static_cast<int>(pages.size());
  const Buffer qkv = bench.random_floats(static_cast<size_t>(tokens) * (kWidth + 2 * kShape.size));
  auto* floats = static_cast<float*>(qkv.get());
  const Buffer in = device.allocate(device.activation_bytes(tokens, kWidth));
  const Buffer out = device.allocate(device.activation_bytes(tokens, kWidth));
  const Activations queries{in.get(), tokens, kWidth};
  device.set_phase(tokens == 1 ? Phase::kDecode : Phase::kPrefill);
  for (int position = 0; position < length; position += tokens) {
    const BatchSpan span{position, tokens, pages, pages};
    batch->assign({&span, 1});
    device.run(RopeCacheOp{Tensor{floats, tokens, kWidth + 2 * kShape.size},
                           {.frequencies = floats},
                           *batch,
                           {keys.get(), values.get(), count},
                           queries});
  }

  std::vector<int32_t> visible((length - tokens) / kRatio);
  std::iota(visible.begin(), visible.end(), 0);
  std::vector<int32_t> lists(tokens, kChosen);  // The counts, and then the rows.
  for (int token = 0; token < tokens; ++token)
    std::ranges::sample(visible, std::back_inserter(lists), kChosen, bench.random());
  const Buffer selection = device.allocate(lists.size() * sizeof(int32_t));
  device.upload(selection.get(), lists.data(), lists.size() * sizeof(int32_t));
  const auto* counts = static_cast<const int32_t*>(selection.get());
  const AttentionOptions options{
      .scale = 1 / std::sqrt(static_cast<float>(kShape.size)),
      .sinks = floats,
      .selected = {{values.get(), values.get(), count}, kRatio, counts + tokens, counts, kChosen},
      .cos_sin = floats};
  bench.report(
      fmt::format("selected d512 64/1, {} of {}", tokens, length),
      {4.0 * tokens * (kShape.window + kChosen) * kWidth, 2.0 * sizeof(uint16_t) * tokens * kWidth},
      4, tokens == 1, [&](size_t /*copy*/) {
        device.run(AttentionOp{queries,
                               options,
                               *batch,
                               {keys.get(), keys.get(), count},
                               {out.get(), tokens, kWidth}});
      });
}

}  // namespace

void bench_attention(OpBench& bench) {
  const HeadShape qwen{32, 8, 128};
  const HeadShape gemma{8, 2, 512};
  const HeadShape sliding{16, 8, 256, 1024};
  const int prompt = bench.on_gpu() ? 8192 : 512;
  attention(bench, qwen, 1, 1, 2048);
  if (bench.on_gpu()) {
    attention(bench, qwen, 1, 1, 32768);
    attention(bench, qwen, 32, 1, 1152);
    attention(bench, qwen, 1, 2048, 2048);
    attention(bench, sliding, 1, 1, 2048);
    attention(bench, gemma, 1, 1, 2048);
    attention(bench, gemma, 1, 1, 32768);
  }
  for (const HeadShape shape :
       {HeadShape{32, 8, 64}, qwen, HeadShape{24, 4, 256}, sliding, gemma, HeadShape{16, 1, 512}})
    attention(bench, shape, 1, prompt, prompt);
  selected(bench, 1, 4096);
  selected(bench, prompt / 4, bench.on_gpu() ? 32768 : 4096);
}

}  // namespace tessera::op_bench
