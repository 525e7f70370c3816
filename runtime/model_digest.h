// Names a loaded model for the disk tier, whose blocks must never be found by another.
#pragma once

#include "kvcache/digest.h"
#include "runtime/load.h"

namespace tessera {

// Of all that decides the bits of the KV cache: the contents of the model and its drafter, the
// options, the devices' kernels, and this program. It reads every weight.
Digest model_digest(const ModelFiles& files, const RunnerOptions& options,
                    const LoadedModel& loaded);

}  // namespace tessera
