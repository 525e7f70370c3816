// A GPU's end of a Link.
#pragma once

#include <memory>

#include "kernels/gpu/gpu_device.h"
#include "kernels/port.h"

namespace tessera::gpu {

std::unique_ptr<Port> port_of(GpuDevice& device, int index);

}  // namespace tessera::gpu
