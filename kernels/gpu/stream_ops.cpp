#include <algorithm>

#include "kernels/gpu/gated_streams.h"
#include "kernels/gpu/gpu_device.h"
#include "kernels/gpu/streams.h"

namespace tessera::gpu {
namespace {

Tensor some_rows(Tensor x, int first, int count) {
  return {x.data + static_cast<size_t>(first) * x.cols, count, x.cols};
}

Mix some_rows(Mix mix, int first, int count) {
  for (Tensor* x : {&mix.streams.values, &mix.streams.gates, &mix.streams.branch, &mix.merged})
    *x = some_rows(*x, first, count);
  if (!mix.merges())
    mix.normed = {mix.normed.units + first, mix.normed.row(first), count, mix.normed.stride};
  return mix;
}

class GpuStreams final : public StreamOps {
 public:
  explicit GpuStreams(GpuDevice& device) : device_(device), gated_(gated_stream_ops(device)) {}

  void mix(const Streams& streams, const Mixer& mixer, Norm norm, Operand out) override {
    run({.streams = streams, .mixer = mixer, .norm = norm, .normed = HalfRows::of(out)});
  }

  void merge(const Streams& streams, const Mixer& mixer, Tensor out) override {
    run({.streams = streams, .mixer = mixer, .merged = out});
  }

  GatedStreamOps& gated() override { return *gated_; }

 private:
  void run(Mix mix) {
    Queue& queue = device_.queue();
    mix.partials = static_cast<float*>(queue.scratch);
    const auto most =
        static_cast<int>(kLeastScratchBytes / (sizeof(float) * Mix::kPartialFloats * mix.slices()));
    const StreamKernels* fast = device_.kernels().streams;
    for (int first = 0; first < mix.rows(); first += most)
      (fast != nullptr ? fast->mix : run_mix)(
          queue, some_rows(mix, first, std::min(most, mix.rows() - first)));
  }

  GpuDevice& device_;
  std::unique_ptr<GatedStreamOps> gated_;
};

}  // namespace

std::unique_ptr<StreamOps> stream_ops(GpuDevice& device) {
  return std::make_unique<GpuStreams>(device);
}

}  // namespace tessera::gpu
