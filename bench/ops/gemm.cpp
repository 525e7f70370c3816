// bench-ops' dense GEMMs, at the shapes of Qwen3-8B, and DeepSeek-V4's block-diagonal one.
#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "bench/ops/op_bench.h"

namespace tessera::op_bench {
namespace {

constexpr int kWidth = 4096;
constexpr int kFfnWidth = 12288;
constexpr int kQkvWidth = 6144;

// `write` is empty for the gated GEMM. With several `blocks`, `cols` is the width of each.
void gemm(OpBench& bench, const char* name, TensorType type, int rows, int cols,
          std::optional<Write> write, const std::vector<int>& token_counts, int blocks = 1) {
  Device& device = bench.device();
  HostMatrix part{type, rows, cols};
  const std::vector<uint8_t> bytes = bench.random_weights(part);
  part.data = bytes.data();
  const int parts = write ? 1 : 2;
  std::vector<std::unique_ptr<Matrix>> copies(kUncachedBytes / (parts * part.bytes()) + 1);
  for (auto& copy : copies)
    copy = blocks > 1 ? device.load_diagonal(part, blocks)
           : write    ? device.load_matrix({&part, 1})
                      : device.load_gated(part, part, {});
  device.reserve(std::ranges::max(token_counts));

  const int width = blocks * cols;
  for (const int tokens : token_counts) {
    const Buffer values = bench.random_floats(static_cast<size_t>(tokens) * std::max(rows, width));
    const Buffer in = device.allocate(device.activation_bytes(tokens, width));
    const Buffer out = device.allocate(device.activation_bytes(tokens, rows));
    const Activations x{in.get(), tokens, width};
    auto* floats = static_cast<float*>(values.get());
    device.set_phase(phase_for(tokens));
    device.run(ToActivationsOp{{floats, tokens, width}, x});
    const Work work{2.0 * parts * tokens * rows * cols, static_cast<double>(parts * part.bytes()),
                    is_quantised(type)};
    bench.report(fmt::format("{} {}x{} {}, {} tokens", name, parts * rows, cols,
                             traits_of(type).name, tokens),
                 work, copies.size(), tokens <= kMaxDecodeRows, [&](size_t copy) {
                   if (write)
                     device.run(GemmOp{x, *copies[copy], {floats, tokens, rows}, *write});
                   else
                     device.run(GatedGemmOp{x, *copies[copy], {out.get(), tokens, rows}});
                 });
  }
}

}  // namespace

void bench_gemm(OpBench& bench) {
  const std::vector<int> tokens = bench.token_counts();
  gemm(bench, "qkv", TensorType::Q4_K, kQkvWidth, kWidth, Write::kStore, tokens);
  gemm(bench, "out", TensorType::Q4_K, kWidth, kWidth, Write::kAdd, tokens);
  for (const TensorType type : {TensorType::Q4_K, TensorType::Q8_0})
    gemm(bench, "gate, up", type, kFfnWidth, kWidth, std::nullopt, tokens);
  for (const TensorType type :
       {TensorType::Q4_K, TensorType::Q6_K, TensorType::Q8_0, TensorType::F16})
    gemm(bench, "down", type, kWidth, kFfnWidth, Write::kAdd, tokens);
  gemm(bench, "8 blocks,", TensorType::Q8_0, 2 * kWidth, kWidth, Write::kStore, tokens, 8);
}

void bench_formats(OpBench& bench) {
  using enum TensorType;
  for (const TensorType type : {IQ1_S, IQ2_XXS, IQ2_S, Q2_0, Q2_K, IQ3_XXS, IQ3_S, Q3_K, IQ4_XS,
                                Q4_K, MXFP4, ROCmFP2, ROCmFP3, ROCmFP4})
    gemm(bench, "gate, up", type, kFfnWidth, kWidth, std::nullopt, bench.token_counts());
}

}  // namespace tessera::op_bench
