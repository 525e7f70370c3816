// What comes before attention in a layer of DeepSeek-V4-Flash that has an indexer.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "bench/ops/paged_step.h"
#include "kernels/quant/half.h"
#include "kernels/sparse_attention/compressor_ops.h"

namespace tessera::op_bench {
namespace {

constexpr HeadShape kShape{.heads = 64, .kv_heads = 1, .size = kLatentHeadSize, .window = 128};
constexpr int kContext = 1 << 20;
constexpr int kRatio = 4;
constexpr int kTop = 512;
constexpr int kLatent = 1024;
constexpr int kFirstCols =
    kLatent + kLatentHeadSize + 4 * (kLatentHeadSize + kIndexHeadSize) + kMaxIndexHeads;
constexpr int kQueryCols = kShape.heads * kLatentHeadSize;
constexpr int kIndexCols = kMaxIndexHeads * kIndexHeadSize;
constexpr float kEps = 1e-6F;

class Step : PagedStep {
 public:
  Step(OpBench& bench, int sequences, int tokens, int depth)
      : PagedStep(bench, bench.device(), kShape, kContext, sequences, tokens, depth) {
    prepare_keys(sequences);
    prepare_queries();
  }

  void report() {
    const auto cache_keys = [&](size_t /*copy*/) { device_.run(CacheKeysOp{keys_, *batch_}); };
    const auto rotate = [&](size_t /*copy*/) { device_.run(RopeQueriesOp{queries_}); };
    const auto select = [&](size_t copy) {
      device_.run(
          SelectRowsOp{{queries_.index_queries, weights_, index_caches_[copy], kRatio, kTop},
                       *batch_,
                       chosen_ + rows_,
                       chosen_});
    };
    double scored = 0;  // Keys, over one sequence's tokens.
    for (int length = depth_ + 1; length <= depth_ + tokens_; ++length)
      if (const int keys = length / kRatio; keys > kTop) scored += keys;
    const double sequences = static_cast<double>(rows_) / tokens_;
    const double flops = 2 * sequences * scored * kIndexCols;
    const double key_bytes = sizeof(float) * static_cast<double>(rows_) * kFirstCols;
    const double query_bytes = 6.0 * rows_ * (kQueryCols + kIndexCols);
    const double index_bytes = 2 * sequences * scored / tokens_ * kIndexHeadSize;

    const auto row = [&](const char* what, Work work, const std::function<void(size_t)>& op) {
      bench_.report(fmt::format("{}, {}", what, name_), work, index_caches_.size(), tokens_ == 1,
                    op);
    };
    row("compressors", {0, key_bytes}, cache_keys);
    row("rotate queries", {0, query_bytes}, rotate);
    row("indexer", {flops, index_bytes}, select);
    row("all three", {flops, key_bytes + query_bytes + index_bytes}, [&](size_t copy) {
      cache_keys(copy);
      rotate(copy);
      select(copy);
    });
  }

 private:
  Tensor random(int rows, int cols) {
    buffers_.push_back(bench_.random_floats(static_cast<size_t>(rows) * cols));
    return {static_cast<float*>(buffers_.back().get()), rows, cols};
  }

  void prepare_keys(int sequences) {
    const Tensor x = random(rows_, kFirstCols);
    const float* constants = random(2 * kRatio, kLatentHeadSize).data;
    const Tensor cos_sin = random(rows_, kRopeColumns);
    device_.run(RopeTableOp{constants, *batch_, cos_sin});
    const Norm norm{constants, kEps};
    int first = 0;
    const auto next = [&](int cols) {
      return columns(x, std::exchange(first, first + cols), cols);
    };
    for (size_t i = 0; i < jobs_.size(); ++i) {
      const Compressor compressor{
          kRatio, i == 0 ? kLatentHeadSize : kIndexHeadSize, true, constants, norm, constants};
      jobs_[i] = {compressor,
                  next(compressor.input_width()),
                  next(compressor.input_width()),
                  {memory(sequences * compressor.state_bytes()), compressor.state_bytes()},
                  {memory(pages_.size() * compressor.page_bytes())}};
    }
    weights_ = next(kMaxIndexHeads);
    keys_ = {.latent = next(kLatent),
             .latent_norm = norm,
             .normed_latent = activations(kLatent),
             .row = next(kLatentHeadSize),
             .row_norm = norm,
             .cos_sin = cos_sin.data,
             .window = {memory(pages_.size() * cache_block_bytes(TensorType::F16, kShape.size))},
             .compressions = jobs_};
  }

  void prepare_queries() {
    const Tensor x = random(rows_, kQueryCols + kIndexCols);
    queries_ = {
        keys_.cos_sin,           columns(x, 0, kQueryCols),          kEps,
        activations(kQueryCols), columns(x, kQueryCols, kIndexCols), activations(kIndexCols)};
    chosen_ = static_cast<int32_t*>(memory(sizeof(int32_t) * rows_ * (kTop + 1)));

    const size_t bytes = pages_.size() * jobs_.back().compressor.page_bytes();
    std::vector<uint16_t> keys(bytes / sizeof(uint16_t));
    std::uniform_real_distribution<float> value(-2, 2);
    for (uint16_t& key : keys) key = float_to_f16(value(bench_.random()));
    index_caches_.resize(std::min<size_t>(kUncachedBytes / bytes + 1, bench_.on_gpu() ? 100 : 1));
    for (KvLayer& cache : index_caches_)
      device_.upload(cache.keys = memory(bytes), keys.data(), bytes);
  }

  std::array<Compression, 2> jobs_;
  KeyInputs keys_;
  QueryInputs queries_;
  Slice weights_;
  std::vector<KvLayer> index_caches_;
  int32_t* chosen_ = nullptr;
};

}  // namespace

void bench_compressor(OpBench& bench) {
  Step(bench, 1, 1, 31'999).report();  // The token ends a block, as one in four does.
  if (!bench.on_gpu()) return Step(bench, 1, 64, 4000).report();
  Step(bench, 1, 1, 255'999).report();
  Step(bench, 32, 1, 3999).report();
  Step(bench, 1, 512, 3500).report();
  Step(bench, 1, 4096, 0).report();
  Step(bench, 1, 4096, 30'000).report();
}

}  // namespace tessera::op_bench
