// A GPU's end of a Link.
#pragma once

#include <memory>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/device/port.h"

namespace tessera::gpu {

std::unique_ptr<Port> port_of(GpuDevice& device, int index);

}  // namespace tessera::gpu
