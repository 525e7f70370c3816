// One row of a GEMM's input, on its way to the start of a block's dynamic shared memory.
#pragma once

#include "kernels/norm/gpu/norm.cuh"

namespace tessera::gpu {

// The constructor waits for the previous kernel and starts to load the row. If `source.x` has no
// data, the input is `x`.
class StagedRow : RowShare {
 public:
  GPU_INLINE StagedRow(const Normed& source, const HalfRows& x, size_t row)
      : RowShare(source.x.cols),
        normed_(source.x.data != nullptr),
        stride_(x.stride),
        row_(source.x.data + row * source.x.cols),
        norm_(source.norm, source.x.cols) {
    await_inputs();
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = read(row_, i);
    if (normed_) return;
    row_scale_ = x.row_scales[row];
    for (int col = 8 * threadIdx.x; col < x.stride; col += 8 * blockDim.x)
      copy_async(values() + col, x.row(row) + col);
    commit_copies();
  }

  GPU_INLINE static uint16_t* values() { return reinterpret_cast<uint16_t*>(dynamic_shared()); }

  // Returns the row's scale.
  GPU_INLINE float finish() {
    if (normed_)
      row_scale_ = norm_.apply([&](int i) { return held_[i]; },
                               [&](int i) { return read(row_, i); }, values(), stride_);
    await_copies<0>();
    __syncthreads();
    return row_scale_;
  }

 private:
  const bool normed_;
  const int stride_;
  const float* row_;
  RowNorm norm_;
  float4 held_[kHeld];
  float row_scale_ = 0;
};

}  // namespace tessera::gpu
