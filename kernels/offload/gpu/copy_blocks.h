// Copies whose list is on the device, where the copy engine could not read it.
#pragma once

#include <cstddef>

#include "kernels/quant/gpu/repack_packed.h"

namespace tessera::gpu {

// Copies the first `bytes` of each block, a multiple of 16. `from` may be pinned host memory.
void copy_blocks(Stream& stream, Blocks to, Blocks from, BlockCount count, size_t bytes);

}  // namespace tessera::gpu
