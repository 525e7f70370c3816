// The encoders' ops on a GPU, but for BiasGemmOp, which is with the other GEMMs.
#include "kernels/device/gpu/gpu_device.h"
#include "kernels/encoder/gpu/encoder.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const LayerNormOp& op) {
  layer_norm(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const EncoderAttentionOp& op) {
  const bool padded = op.results.cols != op.out.cols;
  pad_heads(device.stream(), op, own(op.batch));
  device.run(AttentionOp{
      op.queries, {.scale = op.scale}, op.batch, op.cache, padded ? op.results : op.out});
  if (padded) trim_heads(device.stream(), op, own(op.batch));
}

template <>
void execute(GpuDevice& device, const AddPositionsOp& op) {
  add_positions(device.stream(), op, own(op.batch));
}

template <>
void execute(GpuDevice& device, const MeanPoolOp& op) {
  mean_pool(device.stream(), op, own(op.batch));
}

template <>
void execute(GpuDevice& device, const EmbeddingBagOp& op) {
  sum_bags(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const AffineOp& op) {
  apply(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const PixelsOp& op) {
  apply(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const AddOp& op) {
  apply(device.stream(), op);
}

}  // namespace tessera::gpu
