// What is particular to the CPU device.
#include <doctest/doctest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>

#include "kernels/device/host.h"
#include "kernels/device/thread_pool.h"
#include "kernels/device/timed_device.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {
namespace {

struct FakeRoot {
  FakeRoot() {
    write("proc/meminfo", "MemTotal:  9000 kB\nMemFree: 1 kB\nMemAvailable:  8000 kB\n");
  }
  ~FakeRoot() { std::filesystem::remove_all(root); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }

  std::filesystem::path root =
      std::filesystem::temp_directory_path() / ("tessera-host-" + std::to_string(getpid()));
  cpu::Host host{root};
};

TEST_SUITE_BEGIN("cpu");

TEST_CASE_FIXTURE(FakeRoot, "cpu: the tightest cgroup limits memory and cores") {
  write("proc/self/cgroup", "0::/pod/box\n");
  write("sys/fs/cgroup/pod/box/memory.max", "max\n");
  write("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  CHECK(host.total_memory() == 9000 * 1024);
  CHECK(host.free_memory() == 8000 * 1024);

  write("sys/fs/cgroup/pod/memory.max", "5000\n");
  write("sys/fs/cgroup/pod/memory.current", "3000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 9\ninactive_file 700\nactive_file 300\n");
  write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  CHECK(host.total_memory() == 5000);
  CHECK(host.free_memory() == 3000);
  CHECK(host.cores() == 1);
}

TEST_CASE_FIXTURE(FakeRoot, "cpu: cgroups of version 1 count too") {
  write("proc/self/cgroup", "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "6000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  CHECK(host.total_memory() == 5000);
  CHECK(host.free_memory() == 0);
  CHECK(host.cores() == 1);
}

TEST_CASE("cpu: memory costs nothing until it is used") {
  constexpr size_t kBytes = size_t{256} << 20;
  const auto device = open_device("cpu");
  const Buffer memory = device->allocate(kBytes);
  std::vector<unsigned char> resident(kBytes / getpagesize());
  REQUIRE(mincore(memory.get(), kBytes, resident.data()) == 0);
  CHECK(std::ranges::count(resident, 1) == 0);
  CHECK_THROWS_WITH(device->allocate(size_t{1} << 60), doctest::Contains("out of memory"));
}

TEST_CASE("cpu: a pool with more threads than cores runs each task once") {
  cpu::ThreadPool pool(cpu::Host().cores() + 6);
  int wrong = 0;
  for (int round = 0; round < 5000; ++round) {
    std::vector<int> runs(round % 40);
    pool.run(round % 40,
             [&](int task, int thread) { runs[task] += thread < pool.threads() ? 1 : 2; });
    wrong += std::ranges::count(runs, 1) == std::ssize(runs) ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("cpu: shapes and steps that do not fit are refused") {
  const auto device = open_device("cpu");
  CHECK_THROWS_WITH(device->create_batch({7, 2, 64}, {1, 1, 64}),
                    doctest::Contains("no attention"));
  const auto batch = device->create_batch({2, 1, 64}, {4, 1, 100});
  const std::vector<int32_t> page = {0};
  CHECK_THROWS_WITH(batch->assign(std::array{BatchSpan{0, 5, page}}), doctest::Contains("larger"));
  CHECK_THROWS_WITH(batch->assign(std::array{BatchSpan{64, 1, page}}), doctest::Contains("pages"));
  CHECK_THROWS_WITH(batch->assign(std::array{BatchSpan{100, 1, page}}),
                    doctest::Contains("context"));
}

TEST_CASE("cpu: rounding to int8 does not hide an activation that is not finite") {
  Random random(1);
  const RandomMatrix weights(random, TensorType::Q8_0, 8, 64);
  std::vector<float> x = random.activations(2, 64);
  x[3] = NAN;
  x[100] = INFINITY;
  Target target("cpu", {.kernels = "simd"});
  const auto matrix = target.device().load_matrix(std::array{weights.host()});
  const TestActivations activations(target, 2, 64);
  const TestTensor out(target, std::vector<float>(16), 8);
  target.device().run(ToActivationsOp{TestTensor(target, x, 64), activations});
  target.device().run(GemmOp{activations, *matrix, out});
  CHECK(std::ranges::none_of(out.read(), [](float value) { return std::isfinite(value); }));
}

TEST_CASE("cpu: its one peak rate is memory's, also through a timer") {
  const PeakRates peaks = time_ops(open_device("cpu"))->measure_peak_rates();
  CHECK(std::isfinite(peaks.bytes_per_second));
  CHECK(peaks.bytes_per_second > 0);
  CHECK(peaks.f16_flops + peaks.int8_ops == 0);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tessera::test
