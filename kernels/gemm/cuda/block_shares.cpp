#include "kernels/gemm/cuda/block_shares.h"

#include <algorithm>

#include "kernels/gemm/cuda/split_k.h"

namespace tessera::gpu {
namespace {

// The bytes that an H100 reads in the time that it takes to dequantise a tile.
int arithmetic_cost(Layout layout) {
  switch (layout) {
    case Layout::kIqOctets: return 900;
    case Layout::kIq3: return 830;
    case Layout::kIq2: return 730;
    case Layout::kFp3: return 650;
    default: return 490;
  }
}

int strip_cost(const Segment& segment) {
  return std::max(segment.strip_bytes, segment.col_tiles * arithmetic_cost(segment.layout));
}

}  // namespace

BlockShares::BlockShares(const Stream& stream, const Gemm& gemm, int copies, int quantum)
    : gemm_(gemm), copies_(copies), quantum_(quantum) {
  int enough = 0;  // Becomes the least cost that fits the blocks into one wave.
  for (int step = 1 << 29; step > 0; step /= 2) {
    cost_ = enough + step - 1;
    if (blocks() > stream.multiprocessors) enough += step;
  }
  cost_ = enough;
}

int BlockShares::strips(const Segment& segment) const {
  const int all = ceil_div(strips_to_compute(gemm_, segment), quantum_);
  return std::clamp(cost_ / strip_cost(segment) / quantum_, 1, all) * quantum_;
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
