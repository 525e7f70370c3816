#include "kernels/gemm/cuda/block_shares.h"

#include <algorithm>

namespace tessera::gpu {

BlockShares::BlockShares(const Stream& stream, const Gemm& gemm, int max_strips) : gemm_(gemm) {
  for (int waves = 1; waves == 1 || this->max_strips() > max_strips; ++waves) {
    int enough = 0;  // Becomes the fewest bytes that fit the blocks into `waves` waves.
    for (int step = 1 << 26; step > 0; step /= 2) {
      bytes_ = enough + step - 1;
      if (blocks() > waves * stream.multiprocessors) enough += step;
    }
    bytes_ = enough;
  }
}

int BlockShares::strips(const Segment& segment) const {
  return std::clamp(bytes_ / segment.strip_bytes, 1, all_strips(segment));
}

// A gated GEMM also writes the zeros that pad its result.
int BlockShares::all_strips(const Segment& segment) const {
  const bool padded = gemm_.out.mode == Output::Mode::kGated;
  return (padded ? segment.strips() : ceil_div(segment.rows, kTileRows)) / segment.blocks;
}

int BlockShares::max_strips() const {
  int most = 0;
  for (const Segment& segment : gemm_.segments) most = std::max(most, strips(segment));
  return most;
}

int BlockShares::blocks() const {
  int blocks = 0;
  for (const Segment& segment : gemm_.segments)
    blocks += segment.blocks * ceil_div(all_strips(segment), strips(segment));
  return blocks;
}

}  // namespace tessera::gpu
