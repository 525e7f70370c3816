// Stands in for the back end in a build that has none.
#include "kernels/device/gpu_backend.h"

namespace tessera::gpu {

std::string backend_name() { return ""; }
Census census() { return {0, "this build has no GPU back end"}; }
std::vector<std::string> kernel_sets(int /*index*/) { return {}; }
size_t loaded_bytes(const HostMatrix& shape, int count) { return shape.bytes() * count; }
size_t free_memory(int /*index*/) { return 0; }
std::unique_ptr<Device> open_device(int /*index*/, const DeviceOptions& /*options*/) { return {}; }

}  // namespace tessera::gpu
