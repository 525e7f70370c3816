// The portable ops that treat each token's row by itself.
#pragma once

#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/device/types.h"

namespace tessera::gpu {

void normalise(Queue& queue, const Normed& x, const HalfRows& out);
void add_normed(Queue& queue, const Residual& sum, Tensor out);
void activate(Queue& queue, Tensor gate, Slice up, Activation activation, const HalfRows& out);
void gate(Queue& queue, const HalfRows& x, Slice gates);
void soft_cap(Queue& queue, Tensor x, float cap);
void widen(Queue& queue, const HalfRows& x, Tensor out);
void gather_rows(Queue& queue, Tensor x, const int32_t* rows, Tensor out);

// Only reads, to measure the memory.
void read_zeros(Queue& queue, const void* memory, size_t bytes);

// Whether these kernels, and so all portable ones, were compiled for the selected card.
bool has_code_for_current_device();

}  // namespace tessera::gpu
