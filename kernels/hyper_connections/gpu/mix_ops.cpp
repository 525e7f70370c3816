#include <algorithm>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/hyper_connections/gpu/mix.h"

namespace tessera::gpu {
namespace {

Tensor some_rows(Tensor x, int first, int count) {
  return {x.data + static_cast<size_t>(first) * x.cols, count, x.cols};
}

Mix some_rows(Mix mix, int first, int count) {
  for (Tensor* x : {&mix.streams.values, &mix.streams.gates, &mix.streams.branch, &mix.merged})
    *x = some_rows(*x, first, count);
  if (!mix.merges())
    mix.normed = {mix.normed.row_scales + first, mix.normed.row(first), count, mix.normed.stride};
  return mix;
}

void run_in_pieces(GpuDevice& device, Mix mix) {
  Stream& stream = device.stream();
  mix.partials = static_cast<float*>(stream.scratch);
  const auto most =
      static_cast<int>(kMinScratchBytes / (sizeof(float) * Mix::kPartialFloats * mix.slices()));
  const HcKernels* fast = device.kernels().hyper_connections;
  for (int first = 0; first < mix.rows(); first += most)
    (fast != nullptr ? fast->mix : run_mix)(
        stream, some_rows(mix, first, std::min(most, mix.rows() - first)));
}

}  // namespace

template <>
void execute(GpuDevice& device, const HcMixOp& op) {
  const auto& [streams, mixer, norm, out] = op;
  run_in_pieces(device,
                {.streams = streams, .mixer = mixer, .norm = norm, .normed = HalfRows::of(out)});
}

template <>
void execute(GpuDevice& device, const HcMergeOp& op) {
  const auto& [streams, mixer, out] = op;
  run_in_pieces(device, {.streams = streams, .mixer = mixer, .merged = out});
}

}  // namespace tessera::gpu
