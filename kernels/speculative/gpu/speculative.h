// The speculative ops' kernels, which all kernel sets share.
#pragma once

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/speculative/ops.h"

namespace tessera::gpu {

void place_drafts(Stream& stream, const PlaceDraftsOp& op);
void keep_hidden(Stream& stream, const KeepHiddenOp& op, const BatchView& batch);
void join_mtp_input(Stream& stream, const MtpInputOp& op, const BatchView& batch);
void copy_columns(Stream& stream, const CopyColumnsOp& op);

void convolve_blocks(Stream& stream, const BlockConvolutionOp& op, const BatchView& batch);
void multiply_values(Stream& stream, const MultiplyOp& op);
void keep_top_logits(Stream& stream, const KeepTopLogitsOp& op);
void map_vocabulary(Stream& stream, const MapVocabularyOp& op);

}  // namespace tessera::gpu
