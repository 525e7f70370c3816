#include "kernels/selftest/gpu/self_test.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>
#include <stdexcept>

#include "kernels/hyper_connections/gpu/mix.h"
#include "kernels/linear_attention/gpu/delta.h"
#include "kernels/moe/ops.h"
#include "kernels/sparse_attention/gpu/block_selection.h"
#include "kernels/sparse_attention/gpu/compressor.h"

namespace tessera::gpu {
namespace {

// As a fraction of the largest result. Rounding activations to int8 costs about a seventh of this.
constexpr float kTolerance = 0.03F;
constexpr float kFp8Tolerance = 0.08F;  // Rounding them to E4M3 costs about a third of this.

constexpr int kCols = 512;
constexpr int kShortRows = 160;  // Ends within the second panel.
constexpr int kTallRows = 4608;  // Enough panels for the largest tiles to be chosen.
constexpr int kManyTokens = 200;
constexpr int kCachePages = 5;
constexpr int kLongContext = 30000;  // Every split then goes round its ring of buffers.

constexpr int kHeadSizes[] = {64, 128, 256, 512};
constexpr TensorType kCacheTypes[] = {TensorType::F16, TensorType::Q8_0, TensorType::Q4_0};

// One type for each Layout.
constexpr TensorType kTypes[] = {TensorType::F16,     TensorType::Q8_0,    TensorType::Q4_0,
                                 TensorType::Q4_1,    TensorType::Q5_1,    TensorType::IQ4_NL,
                                 TensorType::Q2_K,    TensorType::Q3_K,    TensorType::Q4_K,
                                 TensorType::Q6_K,    TensorType::IQ2_XXS, TensorType::IQ3_S,
                                 TensorType::ROCmFP2, TensorType::ROCmFP3, TensorType::ROCmFP4,
                                 TensorType::Q2_0,    TensorType::IQ2_XS,  TensorType::FP4_FAST};

// Random halves of either sign, from 2^exponent to four times that.
std::vector<uint16_t> random_halves(size_t count, int exponent) {
  std::minstd_rand random;
  std::vector<uint16_t> halves(count);
  for (uint16_t& half : halves) half = (random() & 0x87ff) + ((15 + exponent) << 10);
  return halves;
}

// Rows of kCols, with codes that are never NaN.
std::vector<uint8_t> random_fp8(int rows) {
  constexpr float kScale = 0x1p-8F;
  std::minstd_rand random;
  std::vector<uint8_t> bytes(HostMatrix{TensorType::FP8, rows, kCols}.bytes());
  for (uint8_t& byte : bytes) byte = random() & 0xf7;
  for (size_t block = 0; block < bytes.size(); block += kFp8Type.block_bytes)
    std::memcpy(&bytes[block], &kScale, sizeof kScale);
  return bytes;
}

std::vector<float> random_floats(size_t count) {
  std::minstd_rand random;
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random()) * 0x1p-30F - 1;
  return values;
}

// Runs ops on both sets of kernels. Its checks throw at the first difference.
class SelfTest {
 public:
  SelfTest(GpuDevice& device, const KernelSet& kernels) : device_(device), kernels_(kernels) {}

  void decode_gemm() {
    for (const TensorType type : kTypes) gemm(type, kShortRows, {1, 5, 13, 29, 61, kManyTokens});
    if (kernels_.has_fp8) gemm(TensorType::FP8, kShortRows, {1, 29});
    for (const int tokens : {2, 29}) gated_gemm(tokens);
  }

  void prefill_gemm() {
    for (const TensorType type : kTypes) gemm(type, kShortRows, {9, kManyTokens});
    for (const TensorType type : {TensorType::F16, TensorType::Q4_K, TensorType::Q6_K})
      gemm(type, kTallRows, {kManyTokens});
    for (const int rows : {kShortRows, kTallRows})
      gemm(TensorType::Q4_K, rows, {kManyTokens}, true);
    gated_gemm(kManyTokens);
    if (!kernels_.has_fp8) return;
    for (const int rows : {kShortRows, kTallRows}) gemm(TensorType::FP8, rows, {kManyTokens});
  }

  void experts() {
    for (const TensorType type : kTypes) moe(type);
  }

  void prefill_attention() {
    for (const TensorType type : kCacheTypes)
      for (const int size : kHeadSizes) attention(type, size, 150, 75);
  }

  void split_attention() {
    for (const TensorType type : kCacheTypes)
      for (const int size : kHeadSizes) {
        attention(type, size, 60, 5);
        attention(type, size, kLongContext, 1);
      }
  }

  void prefill_selection() { attention(TensorType::F16, 512, 900, 20, true); }
  void split_selection() { attention(TensorType::F16, 512, kLongContext, 2, true); }

  void hyper_connections() { test_hyper_connections(device_, kernels_); }
  void indexer() { test_indexer(device_, kernels_); }
  void blocks() { test_block_selection(device_, kernels_); }

  void delta() {
    const float* noise = inputs(kDeltaTestTokens, kDeltaTestShape.conv_width()).data;
    compare_activations("a scan", kDeltaTestTokens, kDeltaTestShape.value_width(),
                        [&](Activations out) { test_delta_net(device_, noise, out); });
  }

 private:
  template <class T>
  Buffer uploaded(const std::vector<T>& values) {
    Buffer memory = device_.allocate(values.size() * sizeof(T));
    device_.upload(memory.get(), values.data(), values.size() * sizeof(T));
    return memory;
  }

  // In kTypes every f16 scale is aligned, so small halves make a valid matrix of any of them.
  HostMatrix weights(TensorType type, int rows, int skip = 0) const {
    return {type, rows, kCols, reinterpret_cast<const uint8_t*>(weights_.data() + skip)};
  }
  Tensor inputs(int rows, int cols) const {
    return {static_cast<float*>(floats_.get()), rows, cols};
  }
  Activations activations(int rows, int cols) const { return {activations_.get(), rows, cols}; }

  void gemm(TensorType type, int rows, std::initializer_list<int> token_counts,
            bool precise = false) {
    const bool fp8 = type == TensorType::FP8;
    const std::vector<uint8_t> blocks = random_fp8(fp8 ? rows : 0);
    HostMatrix host = fp8 ? HostMatrix{type, rows, kCols, blocks.data()} : weights(type, rows);
    host.precise = precise;
    const auto matrix = device_.load_matrix({&host, 1});
    for (const int tokens : token_counts) {
      device_.run(ToActivationsOp{inputs(tokens, kCols), activations(tokens, kCols)});
      compare(
          fmt::format("{} [{} x {}], {} tokens", traits_of(type).name, rows, kCols, tokens), tokens,
          rows,
          [&](Tensor out) {
            device_.run(GemmOp{activations(tokens, kCols), *matrix, out, Write::kAdd});
          },
          fp8 ? kFp8Tolerance : kTolerance);
    }
  }

  void gated_gemm(int tokens) {
    const auto matrix = device_.load_gated(weights(TensorType::Q4_0, kShortRows),
                                           weights(TensorType::Q4_0, kShortRows, kCols + 1), {});
    device_.run(ToActivationsOp{inputs(tokens, kCols), activations(tokens, kCols)});
    compare_activations(fmt::format("gated Q4_0, {} tokens", tokens), tokens, kShortRows,
                        [&](Activations out) {
                          device_.run(GatedGemmOp{activations(tokens, kCols), *matrix, out});
                        });
  }

  // Covers both phases, with few tokens and with many. The routes are given, so both
  // sets share them.
  void moe(TensorType type) {
    constexpr int kExperts = 3, kTopK = 2, kSize = 256;
    std::vector<HostExpert> each;
    const auto part = [&](int index) {
      return HostMatrix{type, kSize, kSize, weights(type, 0, index * (kCols + 1)).data};
    };
    for (int e = 0; e < 3 * kExperts; e += 3) each.push_back({part(e), part(e + 1), part(e + 2)});
    const auto experts = device_.load_experts(each, kTopK, {});
    if (type == kTypes[0]) device_.reserve(kManyTokens);
    std::vector<int32_t> pattern(size_t{kManyTokens} * kTopK);
    for (size_t i = 0; i < pattern.size(); ++i) pattern[i] = static_cast<int32_t>(i % 7 % kExperts);
    const Buffer chosen = uploaded(pattern);
    using enum Phase;
    for (const auto& step :
         {std::pair(kDecode, 1), {kDecode, 19}, {kPrefill, 9}, {kPrefill, kManyTokens}}) {
      const int tokens = step.second;
      device_.set_phase(step.first);
      const Routes routes{static_cast<int32_t*>(chosen.get()), inputs(1, 1).data, tokens, kTopK};
      device_.run(ToActivationsOp{inputs(tokens, kSize), activations(tokens, kSize)});
      compare(fmt::format("{} experts, {} tokens", traits_of(type).name, tokens), tokens, kSize,
              [&](Tensor out) {
                device_.run(MoeExpertsOp{
                    {.workspace = activations(tokens, kSize)}, *experts, routes, out, Write::kAdd});
              });
    }
  }

  void attention(TensorType type, int size, int position, int tokens, bool selects = false) {
    const HeadShape shape{.heads = selects ? 16 : 4,
                          .kv_heads = selects ? 1 : 2,
                          .size = size,
                          .window = selects ? 100 : 0};
    std::vector<int32_t> pages(pages_for(position + tokens));
    for (size_t i = 0; i < pages.size(); ++i)
      pages[i] = static_cast<int32_t>(3 * i % (kCachePages - 1));
    pages.back() = kCachePages - 1;  // The others repeat, but decode writes this one as it reads.
    const BatchSpan span{position, tokens, pages, pages};
    const auto batch = device_.create_batch(shape, {tokens, 1, position + tokens, tokens});
    batch->assign({&span, 1});

    // As Q8_0, random halves are random codes and small scales.
    const int cache_halves = kCachePages * shape.kv_heads * cache_block_bytes(type, size) / 2;
    const Buffer memory =
        uploaded(random_halves(size_t{2} * cache_halves, is_quantised(type) ? -7 : -1));
    KvLayer cache{memory.get(), static_cast<uint16_t*>(memory.get()) + cache_halves, kCachePages,
                  type, type};
    const Activations queries = activations(tokens, shape.heads * size);
    const Tensor qkv = inputs(tokens, (shape.heads + 2 * shape.kv_heads) * size);
    const HeadTransform transform{.frequencies = inputs(1, size / 2).data};
    AttentionOptions options{0.25F};
    if (selects) {
      cache.values = cache.keys;
      options.selected = {cache, 4};
    }
    compare_activations(
        fmt::format("{} heads of size {}, {} tokens after {}", traits_of(type).name, size, tokens,
                    position),
        tokens, queries.cols, [&](Activations out) {
          device_.run(RopeAttentionOp{qkv, transform, options, *batch, cache, queries, out});
        });
  }

  void compare_activations(const std::string& what, int rows, int cols,
                           const std::function<void(Activations)>& op) {
    const Buffer memory = device_.allocate(device_.activation_bytes(rows, cols));
    compare(what, rows, cols, [&](Tensor out) {
      device_.zero(memory.get(), device_.activation_bytes(rows, cols));
      op({memory.get(), rows, cols});
      device_.run(FromActivationsOp{{memory.get(), rows, cols}, out});
    });
  }

  // The kernel under test goes first, so that it cannot profit from what the other left in scratch.
  void compare(const std::string& what, int rows, int cols, const std::function<void(Tensor)>& op,
               float tolerance = kTolerance) {
    const size_t count = static_cast<size_t>(rows) * cols;
    auto* got = static_cast<float*>(answers_.get());
    float* expected = got + count;
    const auto run = [&](const KernelSet& kernels, float* answer) {
      device_.use(kernels);
      device_.zero(out_.get(), count * sizeof(float));
      op({static_cast<float*>(out_.get()), rows, cols});
      device_.download(answer, out_.get(), count * sizeof(float));
    };
    run(kernels_, got);
    run(KernelSet{}, expected);
    device_.synchronize();

    float largest = 0;
    for (size_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(expected[i]));
    for (size_t i = 0; i < count; ++i)
      if (!(std::abs(got[i] - expected[i]) < tolerance * largest))
        throw std::runtime_error(fmt::format("{}: result [{}][{}] is {:.4g} instead of {:.4g}",
                                             what, i / cols, i % cols, got[i], expected[i]));
  }

  static constexpr int kMaxInputs = 4 * kManyTokens * kCols;
  static constexpr size_t kMaxResultBytes = sizeof(float) * kManyTokens * kTallRows;

  GpuDevice& device_;
  const KernelSet& kernels_;
  std::vector<uint16_t> weights_ = random_halves(size_t{kTallRows} * kCols, -7);
  Buffer floats_ = uploaded(random_floats(kMaxInputs));
  Buffer activations_ = device_.allocate(device_.activation_bytes(kManyTokens, 2 * kCols));
  Buffer out_ = device_.allocate(kMaxResultBytes);
  Buffer answers_ = device_.allocate_host(2 * kMaxResultBytes);
};

}  // namespace

void self_test(GpuDevice& device, const KernelSet& kernels) {
  const KernelSet portable;
  if (kernels.name == portable.name) return;
  const auto start = std::chrono::steady_clock::now();
  device.reserve(kManyTokens);
  SelfTest test(device, kernels);
  KernelSet kept = kernels;

  const auto judge = [&](const char* name, auto kernel, void (SelfTest::*check)(),
                         Phase phase = Phase::kPrefill) {
    try {
      device.set_phase(phase);
      (test.*check)();
      device.report(fmt::format("{} {}: passed", kernels.name, name));
    } catch (const std::runtime_error& error) {
      device.synchronize();  // Throws again if the card has faulted, as nothing can run then.
      kept.*kernel = portable.*kernel;
      device.report(fmt::format("{} {}: FAILED ({})", kernels.name, name, error.what()));
      spdlog::warn(
          "{}: the {} kernel for {} failed its self-test, so a slower one is used. Please report "
          "this with the output of `tessera devices`. {}",
          device.info().name, kernels.name, name, error.what());
    }
  };
  judge("decode GEMM", &KernelSet::gemm_decode, &SelfTest::decode_gemm, Phase::kDecode);
  judge("prefill GEMM", &KernelSet::gemm_prefill, &SelfTest::prefill_gemm);
  judge("prefill attention", &KernelSet::attend_prefill, &SelfTest::prefill_attention);
  judge("decode attention", &KernelSet::attend_splits, &SelfTest::split_attention, Phase::kDecode);
  judge("prefill attention to selected keys", &KernelSet::attend_selected,
        &SelfTest::prefill_selection);
  judge("decode attention to selected keys", &KernelSet::attend_selected_splits,
        &SelfTest::split_selection, Phase::kDecode);
  judge("experts", &KernelSet::experts, &SelfTest::experts);
  if (kernels.hyper_connections != nullptr)
    judge("hyper-connections", &KernelSet::hyper_connections, &SelfTest::hyper_connections);
  judge("indexer", &KernelSet::compressor, &SelfTest::indexer);
  judge("delta net", &KernelSet::delta, &SelfTest::delta);
  judge("selected blocks", &KernelSet::blocks, &SelfTest::blocks);

  device.set_phase(Phase::kPrefill);
  device.use(kept);
  device.take_trace();
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  device.report(fmt::format("took {:.0f} ms", took.count()));
}

}  // namespace tessera::gpu
