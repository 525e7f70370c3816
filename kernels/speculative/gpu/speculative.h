// The speculative ops' kernels, which all kernel sets share.
#pragma once

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/speculative/ops.h"

namespace tessera::gpu {

void place_drafts(Stream& stream, const PlaceDraftsOp& op);
void keep_hidden(Stream& stream, const KeepHiddenOp& op, const BatchView& batch);
void join_mtp_input(Stream& stream, const MtpInputOp& op, const BatchView& batch);

}  // namespace tessera::gpu
