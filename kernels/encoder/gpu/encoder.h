// The launchers of the encoders' kernels, which all kernel sets share.
#pragma once

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/encoder/ops.h"

namespace tessera::gpu {

// rows.cu

void layer_norm(Stream& stream, const LayerNormOp& op);
void activate_biased(Stream& stream, const BiasGemmOp& op);  // From its workspace.
void add_positions(Stream& stream, const AddPositionsOp& op, const BatchView& batch);
void mean_pool(Stream& stream, const MeanPoolOp& op, const BatchView& batch);
void sum_bags(Stream& stream, const EmbeddingBagOp& op);
void apply(Stream& stream, const AffineOp& op);
void apply(Stream& stream, const PixelsOp& op);
void apply(Stream& stream, const AddOp& op);

// heads.cu

void pad_heads(Stream& stream, const EncoderAttentionOp& op, const BatchView& batch);
void trim_heads(Stream& stream, const EncoderAttentionOp& op, const BatchView& batch);

}  // namespace tessera::gpu
