#include "kernels/gemm/cuda/block_shares.h"

#include <algorithm>

#include "kernels/gemm/cuda/split_k.h"

namespace tessera::gpu {

BlockShares::BlockShares(const Stream& stream, const Gemm& gemm, int copies, int quantum)
    : gemm_(gemm), copies_(copies), quantum_(quantum) {
  int enough = 0;  // Becomes the fewest bytes that fit the blocks into one wave.
  for (int step = 1 << 29; step > 0; step /= 2) {
    bytes_ = enough + step - 1;
    if (blocks() > stream.multiprocessors) enough += step;
  }
  bytes_ = enough;
}

int BlockShares::strips(const Segment& segment) const {
  const int all = ceil_div(strips_to_compute(gemm_, segment), quantum_);
  return std::clamp(bytes_ / segment.strip_bytes / quantum_, 1, all) * quantum_;
}

int BlockShares::ranges(const Segment& segment) const {
  return ceil_div(strips_to_compute(gemm_, segment), strips(segment));
}

int BlockShares::blocks() const {
  int blocks = 0;
  for (const Segment& segment : gemm_.segments) blocks += segment.blocks * ranges(segment);
  return blocks * copies_;
}

}  // namespace tessera::gpu
