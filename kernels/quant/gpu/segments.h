// Making segments, for a matrix or for several experts' matrices, whose strips follow each other.
#pragma once

#include <span>

#include "kernels/quant/gpu/matrix.h"

namespace tessera::gpu {

// Makes a segment of zeros, of the type and size of `shape`, in memory that `storage` receives.
Segment new_segment(Device& device, const HostMatrix& shape, int experts, Buffer& storage);

// Uploads each expert's `evens`, alternating with its `odds` if there are any, and repacks them.
// Throws as require_f16_range() does. All the experts count as one matrix, since some may be dead.
void fill(Device& device, Stream& stream, std::span<const HostMatrix> evens,
          std::span<const HostMatrix> odds, Segment& segment, int first_strip = 0);

// GpuMatrix::gain(), of one interleaved segment or of a gate's and an up projection's.
float gain_of(Device& device, Stream& stream, std::span<const Segment> segments, int experts);

}  // namespace tessera::gpu
