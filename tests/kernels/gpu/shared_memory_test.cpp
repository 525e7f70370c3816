// Kernels for listed keys, on cards with less shared memory than they would like.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include "kernels/device/gpu/gpu_device.h"
#include "tests/kernels/sparse_attention/listed_case.h"

namespace tessera::test {
namespace {

// A launch throws if it asks for more than the stream allows.
TEST_CASE("listed keys: no kernel is chosen that shared memory cannot hold" *
          doctest::test_suite("listed")) {
  if (!has_gpu()) return;
  const ListedAttention few({12, 1, 256}, {{3000, 5}}, 2051);
  const ListedAttention many({8, 4, 256}, {{100, 300}}, 40);
  const std::string name = device_names().front();
  Target target(name, {.kernels = kernel_sets(name).front(), .trace = true});
  if (target.promise().set == "scalar") return;
  int& shared_bytes = static_cast<gpu::GpuDevice&>(target.device()).stream().shared_bytes;
  for (const int kilobytes : {20, 8, 4}) {
    shared_bytes = kilobytes << 10;
    target.begin(fmt::format("{} KB", kilobytes));
    const bool gathers = kilobytes >= 8;
    many.check(target, gathers ? "attention/gathered-mma" : "attention/selected-scalar");
    target.set_phase(Phase::kDecode);
    few.check(target, gathers ? "attention/gathered-mma-split" : "attention/selected-scalar");
    few.run(target);
    target.expect_kernels("prepare", {kilobytes > 8 ? "prepare/shared" : "prepare/global"});
  }
}

}  // namespace
}  // namespace tessera::test
