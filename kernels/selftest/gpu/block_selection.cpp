// The self-test of BlockKernels.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/quant/half.h"
#include "kernels/sparse_attention/gpu/block_selection.h"

namespace tessera::gpu {
namespace {

// Without norms and RoPE, small integers make every score exact, so the choices must be the same.
constexpr BlockIndexer kIndexer{
    .heads = kMaxScoredHeads, .size = kPooledKeySize, .ratio = 4, .top = 12};
constexpr int kPages = 6;
constexpr int kLength = kPages * kPageTokens;
constexpr int kManyTokens = 260;
constexpr int kHeads = 12;
constexpr int kMaxCols = kHeads * 256;
constexpr float kTolerance = 0.01F;  // Of the largest result.

class BlockSelfTest {
 public:
  BlockSelfTest(GpuDevice& device, const KernelSet& kernels) : device_(device), kernels_(kernels) {
    std::iota(pages_.rbegin(), pages_.rend(), 0);
  }

  void run(Phase phase, int tokens, int size, TensorType type) {
    const auto batch = device_.create_batch({kHeads, 1, size}, {tokens, 1, kLength});
    const BatchSpan span{kLength - tokens, tokens, pages_};
    device_.set_phase(phase);
    batch->assign({&span, 1});
    const auto* integers = static_cast<const float*>(integers_.get());
    const int cols = kHeads * size;
    const KvLayer cache{keys_.get(), values_.get(), kPages, type, type};
    const Activations queries{queries_.get(), tokens, cols};
    const Activations out{out_.get(), tokens, cols};
    device_.run(RopeCacheOp{
        {integers, tokens, cols, kStride}, {.frequencies = integers}, *batch, cache, queries});

    const auto answer = [&](const KernelSet& set) {
      device_.use(set);
      device_.zero(out.data, device_.activation_bytes(tokens, cols));
      const Slice raw{integers, tokens, kIndexer.heads * kIndexer.size, kStride};
      SelectedKeys selected;
      device_.run(SelectBlocksOp{
          kIndexer, raw, *batch, {pooled_.get()}, cache, workspace_.get(), selected});
      device_.run(AttentionOp{queries, {.scale = 0.02F, .selected = selected}, *batch, cache, out});
      device_.run(FromActivationsOp{out, {static_cast<float*>(floats_.get()), tokens, cols}});
      std::vector<float> values(static_cast<size_t>(tokens) * cols);
      device_.download(values.data(), floats_.get(), values.size() * sizeof(float));
      device_.synchronize();
      return values;
    };
    // The kernels under test go first, so that they cannot profit from what the portable ones left
    // in scratch.
    const std::vector<float> got = answer(kernels_);
    const std::vector<float> expected = answer(KernelSet{});
    device_.set_phase(Phase::kPrefill);
    const float most = kTolerance * std::ranges::max(expected);
    if (!std::ranges::equal(got, expected,
                            [&](float a, float b) { return std::abs(a - b) < most; }))
      throw std::runtime_error(fmt::format("{} heads of size {}, {} tokens: the results differ",
                                           traits_of(type).name, size, tokens));
  }

 private:
  static constexpr int kStride = 8;  // Rows of inputs overlap.
  static constexpr size_t kCacheHalves = size_t{kLength} * 256;

  template <class Draw>
  Buffer drawn(size_t count, Draw draw) {
    std::vector<decltype(draw())> values(count);
    std::ranges::generate(values, draw);
    Buffer memory = device_.allocate(count * sizeof(values[0]));
    device_.upload(memory.get(), values.data(), count * sizeof(values[0]));
    return memory;
  }
  float integer() { return static_cast<float>(random_() % 5) - 2; }
  // From 1/128 to 1/32, of either sign. As Q8_0, such halves are random codes and small scales.
  uint16_t small_half() { return (random_() & 0x87ff) + (8 << 10); }

  GpuDevice& device_;
  const KernelSet& kernels_;
  std::minstd_rand random_;
  std::vector<int32_t> pages_ = std::vector<int32_t>(kPages);
  Buffer integers_ = drawn(kManyTokens * kStride + kMaxCols, [this] { return integer(); });
  Buffer pooled_ = drawn(kPages * kIndexer.page_bytes() / sizeof(uint16_t),
                         [this] { return float_to_f16(integer()); });
  Buffer keys_ = drawn(kCacheHalves, [this] { return small_half(); });
  Buffer values_ = drawn(kCacheHalves, [this] { return small_half(); });
  Buffer workspace_ = device_.allocate(kManyTokens * kIndexer.workspace_bytes());
  Buffer queries_ = device_.allocate(device_.activation_bytes(kManyTokens, kMaxCols));
  Buffer out_ = device_.allocate(device_.activation_bytes(kManyTokens, kMaxCols));
  Buffer floats_ = device_.allocate(sizeof(float) * kManyTokens * kMaxCols);
};

}  // namespace

void test_block_selection(GpuDevice& device, const KernelSet& kernels) {
  BlockSelfTest test(device, kernels);
  for (const TensorType type : {TensorType::F16, TensorType::Q8_0})
    for (const int size : {128, 256}) test.run(Phase::kDecode, 1, size, type);
  test.run(Phase::kPrefill, kManyTokens, 256, TensorType::Q8_0);
}

}  // namespace tessera::gpu
