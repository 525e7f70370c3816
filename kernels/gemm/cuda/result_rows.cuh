// The rows of one token's result that a block will store or add to.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/quant/gpu/matrix.h"

namespace tessera::gpu {

// The rows' old values arrive in shared memory while the block multiplies.
class ResultRows {
 public:
  static constexpr int bytes(int strips) {
    return round_up<int>(strips * kTileRows * sizeof(float), kSharedLineBytes);
  }

  // Construct this after await_inputs().
  GPU_INLINE ResultRows(float* rows, int count, bool adds, uint8_t* memory)
      : rows_(rows), count_(count), adds_(adds), before_(reinterpret_cast<float*>(memory)) {
#pragma unroll 1
    for (int row = threadIdx.x; adds_ && row < count_; row += blockDim.x)
      copy_word_async(before_ + row, rows_ + row, true);
  }

  // A block barrier, after which all of the block's copies are there.
  GPU_INLINE static void await() {
    commit_copies();
    await_copies<0>();
    __syncthreads();
  }

  GPU_INLINE void finish(int pair, float2 sum) const {
    const float2 before = adds_ ? load<float2>(before_ + 2 * pair) : float2{0, 0};
    if (2 * pair < count_) rows_[2 * pair] = before.x + sum.x;
    if (2 * pair + 1 < count_) rows_[2 * pair + 1] = before.y + sum.y;
  }

 private:
  float* rows_;
  int count_;
  bool adds_;
  float* before_;
};

}  // namespace tessera::gpu
