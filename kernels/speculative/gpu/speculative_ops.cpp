// The speculative ops on a GPU.
#include "kernels/device/gpu/gpu_device.h"
#include "kernels/speculative/gpu/speculative.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const PlaceDraftsOp& op) {
  place_drafts(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const KeepHiddenOp& op) {
  keep_hidden(device.stream(), op, own(op.batch));
}

template <>
void execute(GpuDevice& device, const MtpInputOp& op) {
  join_mtp_input(device.stream(), op, own(op.batch));
}

template <>
void execute(GpuDevice& device, const CopyColumnsOp& op) {
  copy_columns(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const BlockConvolutionOp& op) {
  convolve_blocks(device.stream(), op, own(op.batch));
}

template <>
void execute(GpuDevice& device, const MultiplyOp& op) {
  multiply_values(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const KeepTopLogitsOp& op) {
  keep_top_logits(device.stream(), op);
}

template <>
void execute(GpuDevice& device, const MapVocabularyOp& op) {
  map_vocabulary(device.stream(), op);
}

}  // namespace tessera::gpu
