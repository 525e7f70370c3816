// The portable ops that treat each token's row by itself.
#pragma once

#include <optional>

#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/device/types.h"

namespace tessera::gpu {

void normalise(Stream& stream, const Normed& x, const HalfRows& out);
void add_normed(Stream& stream, const Residual& sum, Tensor out);
void add_bias(Stream& stream, Tensor x, const float* bias);
void activate(Stream& stream, Tensor gate, Slice up, Activation activation, const HalfRows& out);
void square_positives(Stream& stream, Tensor x, const HalfRows& out);
void gate(Stream& stream, const HalfRows& x, Slice gates);
void soft_cap(Stream& stream, Tensor x, float cap);
void widen(Stream& stream, const HalfRows& x, Tensor out);
void gather_rows(Stream& stream, Tensor x, const int32_t* rows, Tensor out);

// Only reads, to measure memory bandwidth.
void read_zeros(Stream& stream, const void* memory, size_t bytes);

// Empty unless the selected card can run these kernels, and so all portable ones. In CUDA it is the
// architecture that they were compiled for, such as 86, which may be older than the card's.
std::optional<int> current_code_version();

}  // namespace tessera::gpu
