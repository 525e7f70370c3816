// An attention layer of Qwen3.8-Flash-Next: its indexer, and attention to the keys that it selects.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/ops/paged_step.h"
#include "kernels/quant/half.h"
#include "kernels/sparse_attention/block_keys.h"

namespace tessera::op_bench {
namespace {

constexpr HeadShape kShape{.heads = 24, .kv_heads = 2, .size = 256};
constexpr BlockIndexer kSizes{.heads = 4, .size = 128, .ratio = 4, .top = 512, .rotated = 64};
constexpr int kContext = 262'144;
constexpr int kCols = kShape.heads * kShape.size;
constexpr int kIndexCols = kSizes.heads * kSizes.size;

// The correlation of neighbours' index queries with which they share about 90% of their blocks, as
// in a trained model. With random weights there is none.
constexpr float kAlike = 0.99F;

// One layer's inputs.
class Layer : PagedStep {
 public:
  Layer(OpBench& bench, Device& device, int sequences, int tokens, int depth)
      : PagedStep(bench, device, kShape, kContext, sequences, tokens, depth),
        state_{memory(sequences * sizeof(OpenBlock)), sizeof(OpenBlock)} {
    indexer_.query_norm = indexer_.key_norm = {uploaded(std::vector<float>(kSizes.size, 1)), 1e-6F};
    indexer_.frequencies = uploaded(std::vector<float>(kShape.size / 2, 1e-4F));
    add_caches();
    device_.run(RopeCacheOp{random_rows(kCols, 0),
                            {.frequencies = indexer_.frequencies},
                            *batch_,
                            copies_[0].cache,
                            queries_});
  }

  void report_parts() {
    row("select blocks", index_work(), [&](size_t copy) { select(copy); });
    report_attention("selected d256");
    row("pool, select, attend",
        {index_work().flops + attention_work().flops, index_work().bytes + attention_work().bytes},
        [&](size_t copy) {
          select(copy);
          attend(copy);
        });
    if (tokens_ == 1) return;
    raw_ = random_rows(kIndexCols + kSizes.size, kAlike);
    report_attention("selected d256, alike");
  }

  void report_attention(const char* what) {
    select(0);
    row(what, attention_work(), [&](size_t copy) { attend(copy); });
  }

 private:
  struct Caches {
    KvLayer cache, pooled;
  };

  void select(size_t copy) {
    const auto& [cache, pooled] = copies_[copy];
    device_.run(
        PoolKeysOp{indexer_, columns(raw_, kIndexCols, kSizes.size), *batch_, state_, pooled});
    device_.run(SelectBlocksOp{indexer_, columns(raw_, 0, kIndexCols), *batch_, pooled, cache,
                               workspace_, selected_});
  }

  void attend(size_t copy) {
    selected_.cache = copies_[copy].cache;
    device_.run(AttentionOp{
        queries_, {.scale = 1.0F / 16, .selected = selected_}, *batch_, selected_.cache, out_});
  }

  Work index_work() const {
    const double blocks = rows_ * (depth_ + tokens_ / 2.0) / kSizes.ratio;
    return {2 * blocks * kIndexCols, 2 * blocks / tokens_ * kSizes.size};
  }

  Work attention_work() const {
    double pairs = 0;  // Of one sequence.
    for (int token = 1; token <= tokens_; ++token)
      pairs += std::min(depth_ + token, kSizes.capacity());
    const double sequences = static_cast<double>(rows_) / tokens_;
    const double key_bytes = static_cast<double>(page_bytes(bench_.runner().key_type) +
                                                 page_bytes(bench_.runner().value_type)) /
                             kPageTokens;
    return {4 * sequences * pairs * kCols,
            sequences * std::min<double>(pairs, depth_ + tokens_) * key_bytes};
  }

  void row(const char* what, Work work, const std::function<void(size_t)>& op) {
    bench_.report_on(device_, fmt::format("{}, {}", what, name_), work, copies_.size(),
                     tokens_ == 1, op);
  }

  static size_t page_bytes(TensorType type) {
    return static_cast<size_t>(kShape.kv_heads) * cache_block_bytes(type, kShape.size);
  }

  template <class T>
  T* uploaded(const std::vector<T>& values) {
    void* start = memory(values.size() * sizeof(T));
    device_.upload(start, values.data(), values.size() * sizeof(T));
    return static_cast<T*>(start);
  }

  // Each row has this correlation with the one before.
  Tensor random_rows(int cols, float correlation) {
    std::uniform_real_distribution<float> noise(-2, 2);
    std::vector<float> values(static_cast<size_t>(rows_) * cols);
    for (float& value : values) value = noise(bench_.random());
    for (size_t i = cols; i < values.size(); ++i)
      values[i] =
          correlation * values[i - cols] + std::sqrt(1 - correlation * correlation) * values[i];
    return {uploaded(values), rows_, cols};
  }

  // As Q8_0, random halves are random codes and scales.
  void add_caches() {
    std::vector<uint16_t> halves(size_t{1} << 21);
    std::uniform_real_distribution<float> value(-2, 2);
    for (uint16_t& half : halves) half = float_to_f16(value(bench_.random()));
    const uint16_t* pattern = uploaded(halves);
    const auto array = [&](size_t page) {
      const size_t bytes = pages_.size() * page;
      const size_t step = halves.size() * sizeof(uint16_t);
      auto* start = static_cast<uint8_t*>(memory(bytes));
      for (size_t done = 0; done < bytes; done += step)
        device_.copy(start + done, pattern, std::min(step, bytes - done));
      return start;
    };
    const TensorType keys = bench_.runner().key_type;
    const TensorType values = bench_.runner().value_type;
    const auto read = static_cast<size_t>(attention_work().bytes);
    copies_.resize(bench_.on_gpu() ? std::min<size_t>(kUncachedBytes / read + 1, 24) : 1);
    for (Caches& copy : copies_)
      copy = {{array(page_bytes(keys)), array(page_bytes(values)), static_cast<int>(pages_.size()),
               keys, values},
              {array(kSizes.page_bytes())}};
  }

  StateLayer state_;
  BlockIndexer indexer_ = kSizes;
  Tensor raw_ = random_rows(kIndexCols + kSizes.size, 0);
  void* workspace_ = memory(rows_ * kSizes.workspace_bytes());
  Activations queries_ = activations(kCols);
  Activations out_ = activations(kCols);
  std::vector<Caches> copies_;
  SelectedKeys selected_;
};

}  // namespace

void bench_blocks(OpBench& bench) {
  Device& device = bench.device();
  if (!bench.on_gpu()) return Layer(bench, device, 1, 1, 12'000).report_parts();
  Layer(bench, device, 1, 1, 500).report_parts();
  Layer(bench, device, 1, 1, 31'999).report_parts();
  Layer(bench, device, 32, 1, 7999).report_parts();
  Layer(bench, device, 1, 4096, 0).report_parts();
  Layer(bench, device, 1, 2048, 32'000).report_parts();
  const auto portable = open_device(device.info().name, {.kernels = "scalar"});
  for (const int tokens : {1, 512}) {
    Layer(bench, device, 1, tokens, 12'000).report_attention("selected d256");
    Layer(bench, *portable, 1, tokens, 12'000).report_attention("selected d256, scalar");
  }
}

}  // namespace tessera::op_bench
