// How a decode GEMM divides its weights: a block on each multiprocessor takes consecutive strips of
// one segment, and all take about as long.
#pragma once

#include "kernels/gemm/gpu/gemm.h"

namespace tessera::gpu {

class BlockShares {
 public:
  // Makes one wave of blocks if it can. Each range of strips has `copies` blocks, and is a multiple
  // of `quantum` strips.
  BlockShares(const Stream& stream, const Gemm& gemm, int copies = 1, int quantum = 1);

  int strips(const Segment& segment) const;  // In each range but the segment's last.
  int ranges(const Segment& segment) const;  // If it is diagonal, in each of its blocks.

 private:
  int blocks() const;

  const Gemm& gemm_;
  int copies_, quantum_;
  int cost_ = 0;  // The most for a range, unless `quantum_` strips are more.
};

}  // namespace tessera::gpu
