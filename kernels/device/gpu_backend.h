// The GPU back end of this build, as plain C++ sees it.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "kernels/device/device.h"

namespace tessera::gpu {

struct Census {
  int count = 0;
  std::string why_none;
};

std::string backend_name();  // "cuda" or "hip"
Census census();
std::vector<std::string> kernel_sets(int index);
// The memory that `count` matrices of this shape and type take together. It needs no card.
size_t loaded_bytes(const HostMatrix& shape, int count);
size_t free_memory(int index);  // Without opening the device.
std::unique_ptr<Device> open_device(int index, const DeviceOptions& options);

}  // namespace tessera::gpu
