// One layer's routed experts, from the norm to the sum, at the shapes of published models.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/ops/op_bench.h"
#include "kernels/moe/ops.h"

namespace tessera::op_bench {
namespace {

struct Model {
  const char* name;
  ExpertShape shape;
  TensorType gate_up, down;
  ExpertScore score = ExpertScore::kSoftmax;
};

constexpr Model kModels[] = {
    {"Qwen3-30B", {128, 8, 2048, 768}, TensorType::Q4_K, TensorType::Q4_K},
    {"Gemma 4 26B", {128, 8, 2816, 704}, TensorType::Q4_0, TensorType::Q4_0},
    {"DeepSeek-V4",
     {256, 6, 4096, 2048},
     TensorType::IQ2_XXS,
     TensorType::Q2_K,
     ExpertScore::kSqrtSoftplus},
    {"Flash-Next", {512, 10, 2560, 640}, TensorType::Q2_0, TensorType::Q2_0},
};

std::unique_ptr<Matrix> random_router(OpBench& bench, const ExpertShape& shape) {
  std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(shape.hidden_size)));
  std::vector<float> values(static_cast<size_t>(shape.count) * shape.hidden_size);
  for (float& value : values) value = normal(bench.random());
  const HostMatrix matrix{TensorType::F32, shape.count, shape.hidden_size,
                          reinterpret_cast<const uint8_t*>(values.data())};
  return bench.device().load_matrix({&matrix, 1});
}

void bench_model(OpBench& bench, const Model& model) {
  Device& device = bench.device();
  const ExpertShape& shape = model.shape;
  HostMatrix up{model.gate_up, shape.intermediate_size, shape.hidden_size};
  HostMatrix down{model.down, shape.hidden_size, shape.intermediate_size};
  const std::vector<uint8_t> up_bytes = bench.random_weights(up),
                             down_bytes = bench.random_weights(down);
  up.data = up_bytes.data();
  down.data = down_bytes.data();
  const auto experts =
      device.load_experts(std::vector(shape.count, HostExpert{up, up, down}), shape.top_k, {});
  const auto matrix = random_router(bench, shape);
  const Router router{.matrix = matrix.get(), .score = model.score};
  device.reserve(std::ranges::max(bench.token_counts()));

  for (const int tokens : bench.token_counts()) {
    device.set_phase(phase_for(tokens));
    // Other rows choose other experts, which the cache does not hold.
    const size_t inputs = tokens <= kMaxDecodeRows ? 16 : 1;
    const size_t size = static_cast<size_t>(tokens) * shape.hidden_size;
    const Buffer x = bench.random_floats(inputs * size);
    const Buffer norm = bench.random_floats(shape.hidden_size);
    const Buffer out = bench.random_floats(size);
    const Buffer workspace = device.allocate(device.activation_bytes(tokens, shape.hidden_size));
    const double touched =
        shape.count * (1 - std::pow(1 - static_cast<double>(shape.top_k) / shape.count, tokens));
    const Work work{6.0 * tokens * shape.top_k * shape.hidden_size * shape.intermediate_size,
                    touched * static_cast<double>(2 * up.bytes() + down.bytes()), true};
    bench.report(fmt::format("experts of {} {}, {} tokens", model.name,
                             traits_of(model.gate_up).name, tokens),
                 work, inputs, tokens <= kMaxDecodeRows, [&](size_t input) {
                   const Normed h{
                       {static_cast<float*>(x.get()) + input * size, tokens, shape.hidden_size},
                       {static_cast<const float*>(norm.get()), 1e-6F},
                       {workspace.get(), tokens, shape.hidden_size}};
                   device.run(MoeOp{h,
                                    router,
                                    h,
                                    *experts,
                                    {static_cast<float*>(out.get()), tokens, shape.hidden_size},
                                    Write::kAdd});
                 });
  }
}

}  // namespace

void bench_experts(OpBench& bench) {
  for (const Model& model : std::span(kModels).first(bench.on_gpu() ? std::size(kModels) : 1))
    bench_model(bench, model);
}

}  // namespace tessera::op_bench
