// A GPU loads kernels and captures graphs on first use, which the first request should not pay for.
#pragma once

#include "runtime/runner.h"

namespace tessera {

void warm_up(Runner& runner, bool all_in_vram);

}  // namespace tessera
