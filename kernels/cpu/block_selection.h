// BlockOps on the CPU.
#pragma once

#include <memory>

#include "kernels/block_selection.h"
#include "kernels/compressor.h"
#include "kernels/cpu/kernel_set.h"

namespace tessera::cpu {

std::shared_ptr<BlockOps> block_ops(Context& context, const KernelSet& kernels,
                                    CompressorOps& compressor);

}  // namespace tessera::cpu
