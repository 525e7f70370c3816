// Hyper-connections on a GPU.
#pragma once

#include <span>

#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/hyper_connections/ops.h"

namespace tessera::gpu {

class GpuDevice;
struct GatedMix;
struct KernelSet;
struct Segment;

// One HcMixOp or HcMergeOp, on as many tokens as the scratch can hold partial sums for.
struct Mix {
  HyperConnections streams;
  Mixer mixer;
  Norm norm;
  HalfRows normed;  // The result of a mix,
  Tensor merged;    // or that of a merge.
  // [token, slice, kPartialFloats]: a slice's share of each gate's projection, and its squares.
  float* partials = nullptr;

  static constexpr int kSliceCols = 128;
  static constexpr int kPartialFloats = 32;

  constexpr int rows() const { return streams.branch.rows; }
  constexpr int width() const { return streams.branch.cols; }
  constexpr int slices() const { return ceil_div(width(), kSliceCols); }
  constexpr bool merges() const { return merged.data != nullptr; }
  constexpr int gates() const { return merges() ? kStreams : kGates; }

  constexpr float* residual(size_t row, int index) const {
    return streams.values.data + (row * kStreams + index) * width();
  }
  constexpr float* partial(size_t row, int slice) const {
    return partials + (row * slices() + slice) * kPartialFloats;
  }
};

void run_mix(Stream& stream, const Mix& mix);     // Portable.
void find_gates(Stream& stream, const Mix& mix);  // Only the next join's, from the partial sums.

struct HcKernels {
  void (*mix)(Stream&, const Mix&) = run_mix;
  // These return whether they took the work: a whole gated mix, or its `up` GEMM and its mean.
  bool (*gated_mix)(Stream&, const GatedMix&, std::span<const Segment> down,
                    std::span<const Segment> up) = nullptr;
  bool (*weigh)(Stream&, const GatedMix&, std::span<const Segment> up) = nullptr;
};

bool try_gated_mix_mma(Stream& stream, const GatedMix& mix, std::span<const Segment> down,
                       std::span<const Segment> up);
bool try_weigh_wgmma(Stream& stream, const GatedMix& mix, std::span<const Segment> up);

// Hopper mixes tokens of this width in one pass. With fewer of them, L2 spares the portable kernels
// much of their second pass.
inline constexpr int kOnePassWidth = 4096;
inline constexpr int kOnePassTokens = 2048;

extern const HcKernels kHopperHcKernels;

// For the self-test. Throws if the set's HcKernels differ from the portable ones.
void test_hyper_connections(GpuDevice& device, const KernelSet& kernels);

}  // namespace tessera::gpu
