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

// A value of DeviceOptions::kernels that every GPU takes beside its sets. It is batch-invariant:
// all tokens go through the same kernels, so a token's bits do not depend on what else is in its
// step.
inline constexpr const char* kInvariantKernels = "invariant";

std::string backend_name();  // "cuda" or "hip"
Census census();
std::vector<std::string> kernel_sets(int index);
// The memory that `count` matrices of this shape and type take together. It needs no card.
size_t loaded_bytes(const HostMatrix& shape, int count);
std::unique_ptr<Device> open_device(int index, const DeviceOptions& options);

}  // namespace tessera::gpu
