// A device that measures the time that each op takes on another.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/device/device_wrapper.h"

namespace tessera {

struct OpTime {
  std::string op;  // With its matrix, if it has one: "gemm 6144x4096".
  int64_t calls = 0;
  double seconds = 0;
};

// Every op runs between two events, and replay() never uses a graph. So a step is slower here than
// on the device itself, and an op shorter than its own launch seems longer than it is.
class TimedDevice : public DeviceWrapper {
 public:
  using DeviceWrapper::DeviceWrapper;

  // The ops since the last call, slowest first. Waits for the stream.
  virtual std::vector<OpTime> take_times() = 0;
};

std::unique_ptr<TimedDevice> time_ops(std::unique_ptr<Device> device);

}  // namespace tessera
