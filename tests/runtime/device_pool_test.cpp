#include "runtime/placement/device_pool.h"

#include <doctest/doctest.h>

#include <stdexcept>

#include "kernels/device/device_wrapper.h"

namespace tessera::test {
namespace {

// A card that is too full for any probe.
class FullCard final : public DeviceWrapper {
 public:
  FullCard(const std::string& name, double bandwidth)
      : DeviceWrapper(open_device("cpu", {.threads = 1})),
        info_{.name = name, .rated_bandwidth = bandwidth} {}

  const DeviceInfo& info() const override { return info_; }
  PeakRates measure_peak_rates() override { throw std::runtime_error("out of memory"); }

 private:
  DeviceInfo info_;
};

// A card with no bandwidth cannot be opened.
DevicePool machine_of(const std::vector<double>& cards, const RunnerOptions& options = {}) {
  std::vector<std::string> names(cards.size() + 1, "cpu");
  for (size_t i = 0; i < cards.size(); ++i) names[i] = "cuda:" + std::to_string(i);
  const auto open = [cards](const std::string& name, const DeviceOptions& /*options*/) {
    const double bandwidth = name == "cpu" ? 1 : cards.at(name.back() - '0');
    if (bandwidth == 0) throw std::runtime_error(name + " is busy");
    return std::make_unique<FullCard>(name, bandwidth);
  };
  return {{}, options, {[names] { return names; }, open}};
}

TEST_CASE("devices' speeds come from their ratings, with no probe") {
  DevicePool devices = machine_of({960, 320});
  const Machine machine = devices.machine();
  CHECK(machine.speed("cuda:0") == 3 * machine.speed("cuda:1"));
  CHECK(machine.speed("cuda:0") == kGpuOverCpu * machine.speed("cpu"));
}

TEST_CASE("a first GPU that cannot be opened gives way to the next, but not to the CPU") {
  DevicePool devices = machine_of({0, 320});
  CHECK(devices.first().info().name == "cuda:1");
  CHECK(devices.machine().devices == std::vector<std::string>{"cuda:1", "cpu"});
  CHECK_THROWS_WITH(machine_of({0}).first(), "cuda:0 is busy");
  CHECK_THROWS_WITH(machine_of({0, 320}, {.device = "cuda:0,cuda:1"}).first(), "cuda:0 is busy");
}

}  // namespace
}  // namespace tessera::test
