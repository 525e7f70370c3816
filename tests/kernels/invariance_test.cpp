// Within a phase, the GEMMs, MoE and dense attention give a row the same bits in any batch.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

using enum TensorType;
using Floats = std::vector<float>;

// The first has every row. The others reach each kernel and width, at several offsets.
constexpr Chunk kBatches[] = {{0, 300}, {7, 1},   {299, 1}, {3, 2},    {8, 3},   {20, 8},
                              {5, 9},   {40, 16}, {1, 31},  {100, 64}, {90, 100}};
constexpr int kRows = kBatches[0].tokens;

Floats rows_of(const Floats& all, int all_rows, Chunk some) {
  const ptrdiff_t cols = std::ssize(all) / all_rows;
  return {all.begin() + some.position * cols, all.begin() + some.end() * cols};
}

// run(batch) gives the results of those rows.
template <class Run>
void expect_invariant(Target& target, std::span<const Chunk> batches, Run run) {
  const Floats all = run(batches.front());
  target.expect(std::ranges::all_of(all, [](float x) { return std::isfinite(x); }),
                "a result is not finite");
  for (const Chunk batch : batches.subspan(1))
    target.expect(same_bits(run(batch), rows_of(all, batches.front().tokens, batch)),
                  fmt::format("rows {}+{} differ in {}", batch.position, batch.tokens,
                              name_of(target.phase())));
}

// A feed-forward network behind a norm and a deferred residual add, added to its input.
void check_gemms(std::array<TensorType, 3> types, int width, int hidden, Where where) {
  Random random(width);
  const RandomMatrix gate(random, types[0], hidden, width), up(random, types[1], hidden, width),
      down(random, types[2], width, hidden);
  const Floats streams = random.activations(kRows, width),
               branches = random.activations(kRows, width);
  const Floats norm = random.normals(width);
  const auto test = [&](Target& target) {
    Device& device = target.device();
    const auto gated = device.load_gated(gate.host(), up.host(), {});
    const auto plain = device.load_matrix(std::array{down.host()});
    const Array weight(target, norm);
    device.reserve(kRows);
    for (const Phase phase : target.gemm_phases()) {
      target.set_phase(phase);
      expect_invariant(target, kBatches, [&](Chunk batch) {
        const TestTensor stream(target, rows_of(streams, kRows, batch), width);
        const TestTensor branch(target, rows_of(branches, kRows, batch), width);
        const TestTensor x(target, batch.tokens, width);
        const TestActivations workspace(target, batch.tokens, width),
            inner(target, batch.tokens, hidden);
        const Norm both{weight.data(), 1e-6F};
        device.run(NormGatedGemmOp{{x, both, workspace, {stream, branch, both}}, *gated, inner});
        device.run(GemmOp{inner, *plain, x, Write::kAdd});
        return x.read();
      });
    }
  };
  for_each_target(fmt::format("{} [{} x {}]", traits_of(types[0]).name, hidden, width), test,
                  where);
}

// A GEMM that adds to the residual stream may also do the next layer's norm.
void check_fused_norm(int width, int hidden, Where where) {
  Random random(width);
  const RandomMatrix down(random, Q4_K, width, hidden);
  const Floats inputs = random.activations(kRows, hidden),
               streams = random.activations(kRows, width), norm = random.normals(width);
  const auto test = [&](Target& target) {
    Device& device = target.device();
    const auto matrix = device.load_matrix(std::array{down.host()});
    const Array weight(target, norm);
    device.reserve(kRows);
    target.set_phase(Phase::kDecode);
    for (const Chunk batch : kBatches) {
      const auto run = [&](bool fused) {
        const TestTensor raw(target, rows_of(inputs, kRows, batch), hidden);
        const TestTensor x(target, rows_of(streams, kRows, batch), width);
        const TestActivations inner(target, batch.tokens, hidden), out(target, batch.tokens, width);
        const Normed next{x, {weight.data(), 1e-6F}, out};
        device.run(ToActivationsOp{raw, inner});
        device.run(GemmOp{inner, *matrix, x, Write::kAdd, fused ? next : Normed{}});
        if (!fused) device.run(RmsNormOp{next});
        return std::pair(x.read(), out.read());
      };
      const auto [sums, normed] = run(false);
      const auto [fused_sums, fused_normed] = run(true);
      target.expect(same_bits(sums, fused_sums) && same_bits(normed, fused_normed),
                    fmt::format("fusing changes {} rows", batch.tokens));
    }
    if (target.promise().set == "hopper")
      target.expect(device.take_trace().kernels.contains("norm/fused-finish"), "nothing was fused");
  };
  for_each_target(fmt::format("[{} x {}]", width, hidden), test, where);
}

void check_moe(std::array<TensorType, 3> types, ExpertShape shape, Where where) {
  const int width = shape.hidden_size, hidden = shape.intermediate_size;
  Random random(shape.count);
  std::vector<RandomMatrix> parts;
  std::vector<HostExpert> each(shape.count);
  parts.reserve(3 * each.size());
  for (HostExpert& expert : each)
    expert = {parts.emplace_back(random, types[0], hidden, width).host(),
              parts.emplace_back(random, types[1], hidden, width).host(),
              parts.emplace_back(random, types[2], width, hidden).host()};
  const RandomMatrix scores(random, F16, shape.count, width);
  const Floats inputs = random.activations(kRows, width), norm = random.normals(width);
  const auto test = [&](Target& target) {
    Device& device = target.device();
    const auto experts = device.load_experts(each, shape.top_k, {});
    const auto router = device.load_matrix(std::array{scores.host()});
    const Array weight(target, norm);
    device.reserve(kRows);
    for (const Phase phase : target.gemm_phases()) {
      target.set_phase(phase);
      expect_invariant(target, kBatches, [&](Chunk batch) {
        const TestTensor x(target, rows_of(inputs, kRows, batch), width);
        const TestActivations workspace(target, batch.tokens, width);
        const Normed input{x, {weight.data(), 1e-6F}, workspace};
        device.run(MoeOp{input, {.matrix = router.get()}, input, *experts, x, Write::kAdd});
        return x.read();
      });
    }
  };
  for_each_target(
      fmt::format("{} of {} experts in {}", shape.top_k, shape.count, traits_of(types[0]).name),
      test, where);
}

// kRows tokens after `past`. Prefill takes them as one span, and decode also as a span each.
void check_attention(HeadShape shape, int past, TensorType type, Where where) {
  constexpr Chunk kCuts[] = {{0, kRows}, {0, 1}, {288, 1}, {32, 5}, {64, 33}, {96, 200}};
  const int pages = pages_for(past + kRows), cols = (shape.heads + 2 * shape.kv_heads) * shape.size;
  Random random(past);
  const std::vector<int32_t> table = random.permutation(pages);
  const Floats inputs = random.normals(static_cast<size_t>(kRows) * cols);
  const Floats angles = random.normals(shape.size / 2);
  // No pair of these bytes is a large half.
  std::vector<uint8_t> bytes(static_cast<size_t>(pages) * shape.kv_heads *
                             cache_block_bytes(type, shape.size));
  for (uint8_t& byte : bytes) byte = random.bits() & (is_quantised(type) ? 0x9f : 0xbb);
  const auto test = [&](Target& target) {
    Device& device = target.device();
    const Array keys(target, bytes), values(target, bytes);
    const Array frequencies(target, angles);
    const KvLayer cache{keys.data(), values.data(), pages, type, type};
    for (const Phase phase : kPhases) {
      target.set_phase(phase);
      expect_invariant(target, kCuts, [&](Chunk cut) {
        const auto batch = device.create_batch(shape, {cut.tokens, 1, past + kRows, cut.tokens});
        batch->assign(std::array{BatchSpan{past + cut.position, cut.tokens, table, table}});
        const TestTensor qkv(target, rows_of(inputs, kRows, cut), cols);
        const TestActivations queries(target, cut.tokens, shape.heads * shape.size),
            out(target, cut.tokens, shape.heads * shape.size);
        device.run(RopeAttentionOp{
            qkv, {.frequencies = frequencies.data()}, {0.1F}, *batch, cache, queries, out});
        return out.read();
      });
    }
  };
  for_each_target(fmt::format("{}/{} heads of {}, window {}, {}", shape.heads, shape.kv_heads,
                              shape.size, shape.window, traits_of(type).name),
                  test, where);
}

TEST_SUITE_BEGIN("invariance");

TEST_CASE("invariance: GEMMs") {
  check_gemms({Q4_K, Q4_K, Q8_0}, 256, 96, Where::kEverywhere);
  if (!has_gpu()) return;
  for (const TypeTraits& traits : kTensorTypes)
    if (traits.type != I32)
      check_gemms({traits.type, traits.type, traits.type}, 1280, 768, Where::kGpus);
  check_gemms({Q5_0, Q8_0, F16}, 576, 1568, Where::kGpus);
  check_gemms({IQ3_XXS, IQ4_XS, Q3_K}, 512, 4096, Where::kGpus);
  check_gemms({Q4_K, Q4_K, Q6_K}, 4096, 12288, Where::kGpus);
}

TEST_CASE("invariance: a norm that is fused with the GEMM before it") {
  check_fused_norm(96, 256, Where::kCpu);
  if (has_gpu()) check_fused_norm(4096, 12288, Where::kGpus);
}

TEST_CASE("invariance: MoE") {
  check_moe({Q4_K, Q4_K, Q8_0}, {16, 2, 256, 32}, Where::kEverywhere);
  if (!has_gpu()) return;
  check_moe({Q4_K, Q4_K, Q6_K}, {128, 8, 2048, 768}, Where::kGpus);
  check_moe({Q4_K, Q5_K, Q6_K}, {256, 8, 2048, 512}, Where::kGpus);
  check_moe({IQ2_XXS, IQ3_S, Q5_0}, {64, 6, 1024, 160}, Where::kGpus);
}

TEST_CASE("invariance: attention") {
  check_attention({2, 1, 64}, 64, F16, Where::kEverywhere);
  if (!has_gpu()) return;
  for (const TensorType type : {F16, Q8_0, Q4_0})
    for (const HeadShape shape : {HeadShape{9, 3, 64},
                                  {32, 8, 128},
                                  {8, 2, 128, 100},
                                  {24, 4, 256},
                                  {8, 2, 256, 512},
                                  {16, 1, 512}})
      check_attention(shape, 4160, type, Where::kGpus);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
