// Copies by a kernel, which follows other kernels some microseconds sooner than a copy engine.
#pragma once

#include <cstddef>

#include "kernels/device/gpu/stream.h"

namespace tessera::gpu {

// Either end may be pinned memory or a connected peer's. False if the copy is left to the runtime.
bool try_short_copy(Stream& stream, void* to, const void* from, size_t bytes);

}  // namespace tessera::gpu
