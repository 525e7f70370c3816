// The portable kernels of ShortConvOp and MambaOp, which all kernel sets share.
#pragma once

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/linear_attention/mamba.h"
#include "kernels/linear_attention/short_conv.h"

namespace tessera::gpu {

void run_short_conv(Stream& stream, const ShortConv& conv, const BatchView& batch,
                    const HalfRows& out);
void run_mamba(Stream& stream, const MambaPass& pass, const BatchView& batch, const HalfRows& out);

// The scan, unless a block's rows would not share their B and C.
bool try_mamba_prefill(Stream& stream, const MambaPass& pass, const BatchView& batch);

}  // namespace tessera::gpu
