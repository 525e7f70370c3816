// The Sleeper of a GPU, which allocates the memory that it can take away.
#pragma once

#include <memory>

#include "kernels/device/device.h"
#include "kernels/device/sleeper.h"

namespace tessera::gpu {

class GpuDevice;

class GpuSleeper : public Sleeper {
 public:
  // Null if there is too little memory, or the buffer is too small for pages of its own.
  virtual Buffer try_allocate(size_t bytes) = 0;
};

// Each vendor defines it. Null if the card's memory cannot be remapped.
std::unique_ptr<GpuSleeper> open_sleeper(GpuDevice& device, int index);

}  // namespace tessera::gpu
