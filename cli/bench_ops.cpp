// The hot kernels one at a time, at the shapes of Qwen3-8B, beside what the device can do at best.
#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <numeric>
#include <random>

#include "cli/commands.h"
#include "kernels/device.h"
#include "models/sizing.h"

namespace tessera::cli {
namespace {

constexpr int kWidth = 4096;
constexpr int kFfnWidth = 12288;
constexpr int kQkvWidth = 6144;
// An op takes its inputs in turn from copies that add up to this, so that no cache holds them.
constexpr size_t kUncachedBytes = size_t{200} << 20;

struct Work {
  double flops = 0;
  double bytes = 0;   // That must come from memory.
  bool int8 = false;  // Whether the device may multiply in int8.
};

class OpBench {
 public:
  OpBench(Device& device, const RunnerOptions& options)
      : device_(device),
        key_type_(options.key_type),
        value_type_(options.value_type),
        ceilings_(device.measure_ceilings()) {}

  void print_header() const {
    fmt::print("{}, {} kernels. Ceilings: {:.0f} GB/s", device_.info().description,
               device_.info().kernels, ceilings_.bytes_per_second / 1e9);
    if (ceilings_.f16_flops > 0) fmt::print(", {:.0f} TFLOP/s in f16", ceilings_.f16_flops / 1e12);
    if (ceilings_.int8_ops > 0) fmt::print(", {:.0f} TOP/s in int8", ceilings_.int8_ops / 1e12);
    fmt::print("\n\n| {1:<44} | {2:>9} | {3:>8} | {4:>6} | {5:>10} |\n", "", "op", "µs", "TFLOP/s",
               "GB/s", "of ceiling");
    fmt::print("| {0:-<44} | {0:-<8}: | {0:-<7}: | {0:-<5}: | {0:-<9}: |\n", "");
  }

  // `write` is empty for the gated product.
  void product(const char* name, TensorType type, int rows, int cols, std::optional<Write> write,
               const std::vector<int>& token_counts) {
    HostMatrix part{type, rows, cols};
    const std::vector<uint8_t> bytes = random_weights(part.bytes());
    part.data = bytes.data();
    const int parts = write ? 1 : 2;
    std::vector<std::unique_ptr<Matrix>> copies(kUncachedBytes / (parts * part.bytes()) + 1);
    for (auto& copy : copies)
      copy = write ? device_.load_matrix({&part, 1}) : device_.load_gated(part, part, {});
    device_.reserve(std::ranges::max(token_counts));

    for (const int tokens : token_counts) {
      const Buffer values = random_floats(static_cast<size_t>(tokens) * std::max(rows, cols));
      const Buffer in = device_.allocate(device_.operand_bytes(tokens, cols));
      const Buffer out = device_.allocate(device_.operand_bytes(tokens, rows));
      const Operand x{in.get(), tokens, cols};
      auto* floats = static_cast<float*>(values.get());
      device_.to_operand({floats, tokens, cols}, x);
      const Work work{2.0 * parts * tokens * rows * cols, static_cast<double>(parts * part.bytes()),
                      is_quantised(type)};
      report(fmt::format("{} {}x{} {}, {} tokens", name, parts * rows, cols, traits_of(type).name,
                         tokens),
             work, copies.size(), tokens <= 64, [&](size_t copy) {
               if (write)
                 device_.linear(x, *copies[copy], {floats, tokens, rows}, *write);
               else
                 device_.gated_linear(x, *copies[copy], {out.get(), tokens, rows});
             });
    }
  }

  // The last `tokens` of each sequence's `length`, in shuffled pages.
  void attention(HeadShape shape, int sequences, int tokens, int length) {
    const int pages_each = (length + kPageTokens - 1) / kPageTokens;
    std::vector<int32_t> pages(static_cast<size_t>(sequences) * pages_each);
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, random_);
    std::vector<BatchSpan> spans;
    spans.reserve(sequences);
    for (size_t first = 0; first < pages.size(); first += pages_each)
      spans.push_back({0, length, std::span(pages).subspan(first, pages_each)});

    const int rows = sequences * length;
    const int width = (shape.heads + 2 * shape.kv_heads) * shape.size;
    const size_t key_bytes = pages.size() * cache_page_bytes(shape, key_type_);
    const size_t value_bytes = pages.size() * cache_page_bytes(shape, value_type_);
    const auto batch = device_.create_batch(shape, {rows, sequences, length});
    const Buffer qkv = random_floats(static_cast<size_t>(rows) * width);
    const Buffer frequencies = random_floats(shape.size);
    const Buffer in = device_.allocate(device_.operand_bytes(rows, shape.heads * shape.size));
    const Buffer out = device_.allocate(device_.operand_bytes(rows, shape.heads * shape.size));
    Operand queries{in.get(), 0, shape.heads * shape.size};
    const auto fill = [&](KvLayer cache) {
      device_.rotate_and_cache({static_cast<float*>(qkv.get()), queries.rows, width},
                               {.frequencies = static_cast<const float*>(frequencies.get())},
                               *batch, cache, queries);
    };

    std::vector<Buffer> arrays;
    std::vector<KvLayer> caches(kUncachedBytes / (key_bytes + value_bytes) + 1);
    batch->assign(spans);
    queries.rows = rows;
    for (KvLayer& cache : caches) {
      const auto array = [&](size_t bytes) {
        return arrays.emplace_back(device_.allocate(bytes)).get();
      };
      fill(cache = {array(key_bytes), array(value_bytes), static_cast<int>(pages.size()), key_type_,
                    value_type_});
    }
    for (BatchSpan& span : spans) span = {length - tokens, tokens, span.pages};
    batch->assign(spans);
    queries.rows = sequences * tokens;
    fill(caches.front());

    const double pairs = sequences * tokens * (length - tokens / 2.0);
    report(fmt::format("attention d{} {}/{}, {} x {} of {}", shape.size, shape.heads,
                       shape.kv_heads, sequences, tokens, length),
           {4 * pairs * shape.heads * shape.size, static_cast<double>(key_bytes + value_bytes)},
           caches.size(), tokens == 1, [&](size_t copy) {
             device_.attention(queries, {1 / std::sqrt(static_cast<float>(shape.size))}, *batch,
                               caches[copy], {out.get(), queries.rows, queries.cols});
           });
  }

 private:
  // Random codes, with every f16 field finite and below 2.
  std::vector<uint8_t> random_weights(size_t size) {
    std::vector<uint8_t> bytes(size);
    for (size_t i = 0; i + 1 < size; i += 2) {
      const auto bits = random_();
      bytes[i] = bits;
      bytes[i + 1] = bits >> 8 & 0xbf;
    }
    return bytes;
  }

  Buffer random_floats(size_t count) {
    if (normal_.empty()) {
      std::normal_distribution<float> normal;
      normal_.resize(1'000'003);  // A prime, so that no two rows are alike.
      for (float& value : normal_) value = normal(random_);
    }
    Buffer buffer = device_.allocate(count * sizeof(float));
    for (size_t done = 0; done < count; done += normal_.size())
      device_.upload(static_cast<float*>(buffer.get()) + done, normal_.data(),
                     std::min(normal_.size(), count - done) * sizeof(float));
    return buffer;
  }

  // The median of five runs over all copies. Short ops are replayed, as in a decode step.
  void report(const std::string& name, Work work, size_t copies, bool replayed,
              const std::function<void(size_t)>& op) {
    const size_t calls = replayed ? 4 * copies : std::min<size_t>(copies, 4);
    const std::function<void()> ops = [&] {
      for (size_t call = 0; call < calls; ++call) op(call % copies);
    };
    std::array<std::unique_ptr<Event>, 6> marks;
    for (auto& mark : marks) mark = device_.create_event();
    ++replay_key_;
    for (auto& mark : marks) {
      replayed ? device_.replay(replay_key_, ops) : ops();
      mark->record();
    }
    device_.synchronize();
    std::array<double, 5> runs{};
    for (size_t i = 0; i < runs.size(); ++i) runs[i] = marks[i + 1]->seconds_since(*marks[i]);
    std::ranges::sort(runs);
    const double seconds = runs[2] / static_cast<double>(calls);

    double least = work.bytes / ceilings_.bytes_per_second;
    const double peak = std::max(ceilings_.f16_flops, work.int8 ? ceilings_.int8_ops : 0);
    if (peak > 0) least = std::max(least, work.flops / peak);
    fmt::print("| {:<44} | {:>9.1f} | {:>8.1f} | {:>6.0f} | {:>9.0f}% |\n", name, 1e6 * seconds,
               work.flops / seconds / 1e12, work.bytes / seconds / 1e9, 100 * least / seconds);
    std::fflush(stdout);
  }

  Device& device_;
  TensorType key_type_, value_type_;
  Ceilings ceilings_;
  std::mt19937 random_;
  std::vector<float> normal_;
  uint64_t replay_key_ = 0;
};

}  // namespace

void bench_ops(const BenchOpsOptions& options) {
  const RunnerOptions& asked = options.runner;
  const std::unique_ptr<Device> device = open_device(
      choose_device(asked.device), {.kernels = asked.kernels, .threads = asked.threads});
  const bool gpu = device->info().name != "cpu";
  std::vector<int> tokens = options.tokens;
  if (tokens.empty()) tokens = gpu ? std::vector{1, 32, 512, 2048} : std::vector{1, 64};

  OpBench bench(*device, asked);
  bench.print_header();
  bench.product("qkv", TensorType::Q4_K, kQkvWidth, kWidth, Write::kStore, tokens);
  bench.product("out", TensorType::Q4_K, kWidth, kWidth, Write::kAdd, tokens);
  for (const TensorType type : {TensorType::Q4_K, TensorType::Q8_0})
    bench.product("gate, up", type, kFfnWidth, kWidth, std::nullopt, tokens);
  for (const TensorType type :
       {TensorType::Q4_K, TensorType::Q6_K, TensorType::Q8_0, TensorType::F16})
    bench.product("down", type, kWidth, kFfnWidth, Write::kAdd, tokens);

  const HeadShape heads{32, 8, 128};
  const int prompt = gpu ? 8192 : 512;
  bench.attention(heads, 1, 1, 2048);
  if (gpu) {
    bench.attention(heads, 1, 1, 32768);
    bench.attention(heads, 32, 1, 1152);
    bench.attention(heads, 1, 2048, 2048);
  }
  for (const HeadShape shape : {HeadShape{32, 8, 64}, heads, HeadShape{24, 4, 256}})
    bench.attention(shape, 1, prompt, prompt);
}

}  // namespace tessera::cli
