// HIP's virtual memory calls are in beta, so on AMD's cards a model unloads instead of sleeping.
#include "kernels/device/gpu/gpu_sleeper.h"

namespace tessera::gpu {

std::unique_ptr<GpuSleeper> open_sleeper(GpuDevice& /*device*/, int /*index*/) { return nullptr; }

}  // namespace tessera::gpu
