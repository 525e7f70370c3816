// Gated hyper-connections and the n-gram layer on the CPU.
#pragma once

#include <memory>

#include "kernels/cpu/kernel_set.h"
#include "kernels/gated_streams.h"

namespace tessera::cpu {

std::unique_ptr<GatedStreamOps> gated_stream_ops(Context& context, KernelSet& kernels);

}  // namespace tessera::cpu
