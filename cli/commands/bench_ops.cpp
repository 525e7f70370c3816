// `tessera bench-ops`: times the hot kernels one at a time, against the device's peak rates.
#include <algorithm>

#include "bench/ops/op_bench.h"
#include "cli/commands/commands.h"

namespace tessera::cli {
namespace {

using namespace op_bench;

struct OpGroup {
  const char* name;
  void (*run)(OpBench&);
};

constexpr OpGroup kGroups[] = {
    {"products", bench_gemm},
    {"formats", bench_formats},
    {"attention", bench_attention},
    {"compressor", bench_compressor},
    {"streams", bench_hyper_connections},
    {"gated-streams", bench_gated_hyper_connections},
    {"experts", bench_experts},
    {"delta", bench_delta},
    {"blocks", bench_blocks},
    {"sampling", bench_sampling},
    {"collectives", bench_collectives},
};

}  // namespace

std::vector<std::string> op_groups() {
  std::vector<std::string> names;
  for (const OpGroup& group : kGroups) names.emplace_back(group.name);
  return names;
}

void bench_ops(const BenchOpsOptions& options) {
  const RunnerOptions& asked = options.runner;
  const std::unique_ptr<Device> device = open_device(
      choose_device(asked.device), {.kernels = asked.kernels, .threads = asked.threads});
  const OpBenchOptions shared{options.runner, options.tokens};
  OpBench bench(*device, shared);
  for (const OpGroup& group : kGroups)
    if (options.groups.empty() || std::ranges::count(options.groups, group.name) > 0)
      group.run(bench);
}

}  // namespace tessera::cli
