// A device may hold only some of a layer's experts. Device::load_experts() is then given the others
// with their types and sizes but no data, and the MoE ops leave their terms out of the sum. They
// must not be run where none is held.
#pragma once

#include "kernels/moe/ops.h"

namespace tessera {

// A route to this is left out too.
inline constexpr int32_t kNoExpert = kMaxExperts;

inline bool is_held(const HostExpert& expert) { return expert.gate.data != nullptr; }

}  // namespace tessera
