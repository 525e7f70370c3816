#include <doctest/doctest.h>

#include <numeric>

#include "kernels/device/sleeper.h"
#include "tests/kernels/harness.h"

namespace tessera::test {
namespace {

TEST_CASE("sleep: buffers come back at their addresses, and graphs still run" *
          doctest::test_suite("sleep")) {
  constexpr int kCols = 1 << 20;
  constexpr size_t kBytes = sizeof(float) * kCols, kLarge = size_t{256} << 20;
  std::vector<float> values(kCols), got(kCols);
  std::iota(values.begin(), values.end(), 0.0F);
  for (const std::string& name : device_names()) {
    CAPTURE(name);
    const std::unique_ptr<Device> device = open_device(name);
    Sleeper* const sleeper = device->enable_sleep();
    if (sleeper == nullptr) continue;
    const Buffer state = device->allocate(kBytes), small = device->allocate(sizeof(float));
    sleeper->set_contents(Contents::kConstant);
    const Buffer constant = device->allocate(kBytes);
    sleeper->set_contents(Contents::kDisposable);
    const Buffer disposable = device->allocate(kLarge);
    device->upload(constant.get(), values.data(), kBytes);
    const auto read = [&](const Buffer& buffer, size_t count) {
      device->download(got.data(), buffer.get(), sizeof(float) * count);
      device->synchronize();
      return std::vector(got.begin(), got.begin() + static_cast<ptrdiff_t>(count));
    };

    for (int round = 1; round <= 3; ++round) {
      const std::vector<float> own(kCols, static_cast<float>(round));
      device->upload(state.get(), own.data(), kBytes);
      device->upload(small.get(), own.data(), sizeof(float));
      device->upload(disposable.get(), own.data(), kBytes);
      const Tensor capped{static_cast<float*>(disposable.get()), 1, 1024};
      device->replay(1, [&] { device->run(SoftCapOp{capped, 0.5F}); });
      CHECK(read(disposable, 1)[0] < 0.51F);
      sleeper->sleep();
      CHECK(sleeper->host_bytes() == 0);
      CHECK(sleeper->has_room_to_wake(0));
      CHECK(sleeper->has_room_to_wake(size_t{1} << 50) == (sleeper->device_bytes() == 0));
      sleeper->wake();
      CHECK((read(constant, kCols) == values));
      CHECK((read(state, kCols) == own));
      CHECK(read(small, 1)[0] == own[0]);
    }
  }
}

}  // namespace
}  // namespace tessera::test
