// A GPU's end of a Link.
#pragma once

#include <memory>

#include "kernels/device/copy_stream.h"
#include "kernels/device/gpu/gpu_device.h"
#include "kernels/device/port.h"

namespace tessera::gpu {

std::unique_ptr<Port> port_of(GpuDevice& device, int index);
std::unique_ptr<CopyStream> copy_stream_on(int index);  // That device must be selected.

}  // namespace tessera::gpu
