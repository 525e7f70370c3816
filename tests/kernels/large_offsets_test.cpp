// The last page, state slot and expert of a buffer of over 4 GiB give the bits of the first. The
// other suites hold the first to an oracle.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <numeric>

#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

constexpr size_t kFar = size_t{1} << 32;  // Past both int32_t and uint32_t.

// `run(far)` gives an op's results at the start of its buffer, or at the end.
template <class Run>
void expect_same(Target& target, Run run) {
  const std::vector<float> near = run(false);
  const auto is_real = [](float value) { return std::isfinite(value); };
  target.expect(std::ranges::all_of(near, is_real), "a result is not finite");
  target.expect(same_bits(run(true), near), "the results at the buffer's end differ");
}

// An offset that wrapped would land at the buffer's start, and still agree with itself.
void expect_untouched(Target& target, const Buffer& memory, size_t bytes) {
  const Buffer host = target.device().allocate_host(bytes);
  target.device().download(host.get(), memory.get(), bytes);
  target.device().synchronize();
  const std::span start(static_cast<const uint8_t*>(host.get()), bytes);
  target.expect(std::ranges::max(start) == 0, "the buffer's start was written");
}

TEST_CASE("large offsets: the last pages of the KV cache") {
  constexpr HeadShape kShape{8, 2, 128};
  constexpr int kPrompt = 150, kPages = pages_for(kPrompt + 1);
  constexpr int kCols = (kShape.heads + 2 * kShape.kv_heads) * kShape.size;
  for (const TensorType type : {TensorType::F16, TensorType::Q8_0})
    for_each_target(std::string(traits_of(type).name), [&](Target& target) {
      Device& device = target.device();
      const size_t page_bytes =
          kShape.kv_heads * static_cast<size_t>(cache_block_bytes(type, kShape.size));
      const int pool = static_cast<int>(kFar / page_bytes) + 1 + kPages;
      const Buffer keys = device.allocate(pool * page_bytes),
                   values = device.allocate(pool * page_bytes);
      const KvLayer cache{keys.get(), values.get(), pool, type, type};
      const auto batch = device.create_batch(kShape, {kPrompt, 1, kPrompt + 1});
      const Array frequencies(target, Random(1).normals(kShape.size / 2));

      expect_same(target, [&](bool far) {
        const size_t start_bytes = (kPages + 1) * page_bytes;
        for (const Buffer& memory : {keys, values}) device.zero(memory.get(), start_bytes);
        std::vector<int32_t> pages(kPages);
        std::iota(pages.begin(), pages.end(), far ? pool - kPages : 0);
        std::vector<float> results;
        for (const auto [position, tokens] : {Chunk{0, kPrompt}, Chunk{kPrompt, 1}}) {
          const TestTensor qkv(
              target, Random(position).normals(static_cast<size_t>(tokens) * kCols), kCols);
          const TestActivations queries(target, tokens, kShape.heads * kShape.size);
          const TestActivations out(target, tokens, kShape.heads * kShape.size);
          target.set_phase(tokens == 1 ? Phase::kDecode : Phase::kPrefill);
          batch->assign(std::array{BatchSpan{position, tokens, pages}});
          device.run(RopeAttentionOp{
              qkv, {.frequencies = frequencies.data()}, {0.1F}, *batch, cache, queries, out});
          std::ranges::copy(out.read(), std::back_inserter(results));
        }
        for (const Buffer& memory : {keys, values})
          if (far) expect_untouched(target, memory, start_bytes);
        return results;
      });
    });
}

TEST_CASE("large offsets: the last slot of recurrent state") {
  constexpr DeltaShape kShape{2, 4};
  constexpr int kPrompt = 70, kCols = kShape.conv_width();
  constexpr size_t kStride = kShape.state_bytes();
  constexpr int kLastSlot = kFar / kStride + 1;
  for_each_target("a delta net", [&](Target& target) {
    Device& device = target.device();
    const Buffer state = device.allocate((kLastSlot + 1) * kStride);
    const Array weights(target, Random(1).normals(size_t{kCols} * kDeltaTaps));
    const Array rates(target, std::vector<float>(kShape.value_heads, -0.1F));
    const DeltaNet net{.shape = kShape,
                       .conv = weights.data(),
                       .decay_rate = rates.data(),
                       .decay_bias = weights.data(),
                       .norm = {weights.data(), 1e-6F}};
    const Array<uint8_t> workspace(target,
                                   device.workspace_bytes(DeltaNetWorkspace{kShape, kPrompt}));
    const std::vector<int32_t> pages(pages_for(kPrompt + 1));
    const auto batch = device.create_batch({1, 1, 64}, {kPrompt, 1, kPrompt + 1});

    expect_same(target, [&](bool far) {
      device.zero(state.get(), 2 * kStride);
      std::vector<float> results;
      for (const auto [position, tokens] : {Chunk{0, kPrompt}, Chunk{kPrompt, 1}}) {
        const TestTensor x(target, Random(position).normals(static_cast<size_t>(tokens) * kCols),
                           kCols);
        const DeltaInputs inputs{x, columns(x, 0, kShape.value_width()),
                                 columns(x, 0, kShape.value_heads),
                                 columns(x, 4, kShape.value_heads)};
        const TestActivations out(target, tokens, kShape.value_width());
        target.set_phase(tokens == 1 ? Phase::kDecode : Phase::kPrefill);
        batch->assign(std::array{BatchSpan{position, tokens, pages, {}, far ? kLastSlot : 0}});
        device.run(DeltaNetOp{net, inputs, {state.get(), kStride}, *batch, workspace.data(), out});
        std::ranges::copy(out.read(), std::back_inserter(results));
      }
      if (far) expect_untouched(target, state, 2 * kStride);
      return results;
    });
  });
}

// On the CPU each expert has memory of its own.
TEST_CASE("large offsets: the last expert") {
  if (!has_gpu()) return;
  constexpr int kSize = 3072;  // 512 matrices of this size, in Q8_0, take 4.8 GiB.
  Random random(1);
  const RandomMatrix ends(random, TensorType::Q8_0, kSize, kSize),
      others(random, TensorType::Q8_0, kSize, kSize);
  std::vector experts(kMaxExperts, HostExpert{others.host(), others.host(), others.host()});
  experts.front() = experts.back() = {ends.host(), ends.host(), ends.host()};
  const auto test = [&](Target& target) {
    Device& device = target.device();
    if (device.free_memory() < 4 * kFar) {
      MESSAGE("skipped: it needs 16 GiB of VRAM");
      return;
    }
    const auto loaded = device.load_experts(experts, 1, {});
    using enum Phase;
    for (const auto& step : {std::pair(kDecode, 1), {kDecode, 200}, {kPrefill, 2 * kMaxExperts}}) {
      const int rows = step.second;
      target.set_phase(step.first);
      device.reserve(rows);
      const TestTensor x(target, random.activations(rows, kSize), kSize);
      const TestActivations workspace(target, rows, kSize);
      const Array weights(target, std::vector<float>(rows, 1));
      expect_same(target, [&](bool far) {
        const Array chosen(target, std::vector<int32_t>(rows, far ? kMaxExperts - 1 : 0));
        const TestTensor out(target, rows, kSize);
        device.run(MoeExpertsOp{
            {x, {}, workspace}, *loaded, {chosen.data(), weights.data(), rows, 1}, out});
        return out.read();
      });
    }
  };
  for_each_target("512 experts", test, Where::kGpus);
}

}  // namespace
}  // namespace tessera::test
