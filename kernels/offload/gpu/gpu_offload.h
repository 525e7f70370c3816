// Device::open_offload(), for a GPU.
#pragma once

#include <memory>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/offload/offload.h"

namespace tessera::gpu {

std::unique_ptr<Offload> offload_for(GpuDevice& device, const OffloadOptions& options);

}  // namespace tessera::gpu
