// Hyper-connections on a GPU.
#pragma once

#include <memory>

#include "kernels/gpu/operand.h"
#include "kernels/gpu/queue.h"
#include "kernels/streams.h"

namespace tessera::gpu {

class GpuDevice;

std::unique_ptr<StreamOps> stream_ops(GpuDevice& device);

// One call of StreamOps, on as many tokens as have room for their partial sums.
struct Mix {
  Streams streams;
  Mixer mixer;
  Norm norm;
  HalfRows normed;  // The result of mix(),
  Tensor merged;    // or that of merge().
  // [token, slice, kPartialFloats]: a slice's share of each gate's projection, and its squares.
  float* partials = nullptr;

  static constexpr int kSliceCols = 128;
  static constexpr int kPartialFloats = 32;

  constexpr int rows() const { return streams.branch.rows; }
  constexpr int width() const { return streams.branch.cols; }
  constexpr int slices() const { return ceil_div(width(), kSliceCols); }
  constexpr bool merges() const { return merged.data != nullptr; }
  constexpr int gates() const { return merges() ? kStreams : kGates; }

  constexpr float* stream(size_t row, int index) const {
    return streams.values.data + (row * kStreams + index) * width();
  }
  constexpr float* partial(size_t row, int slice) const {
    return partials + (row * slices() + slice) * kPartialFloats;
  }
};

void run_mix(Queue& queue, const Mix& mix);     // Portable.
void find_gates(Queue& queue, const Mix& mix);  // Only the next join's, from the partial sums.

struct StreamKernels {
  void (*mix)(Queue&, const Mix&);
};

extern const StreamKernels kHopperStreams;

}  // namespace tessera::gpu
