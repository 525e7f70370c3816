#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/device.h"

namespace tessera::cpu {

std::vector<std::string> kernel_sets();
std::unique_ptr<Device> open_device(const DeviceOptions& options);

}  // namespace tessera::cpu
