// RopeCacheLatentOp's kernel, which all kernel sets share.
#pragma once

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/attention/ops.h"
#include "kernels/device/gpu/stream.h"

namespace tessera::gpu {

void rotate_and_cache_latent(Stream& stream, const RopeCacheLatentOp& op, const BatchView& batch);

}  // namespace tessera::gpu
