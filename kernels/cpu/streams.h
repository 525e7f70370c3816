// Hyper-connections on the CPU.
#pragma once

#include <memory>

#include "kernels/cpu/kernel_set.h"
#include "kernels/streams.h"

namespace tessera::cpu {

std::unique_ptr<StreamOps> stream_ops(Context& context, KernelSet& kernels);

}  // namespace tessera::cpu
