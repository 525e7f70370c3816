// How a GEMV or small-batch GEMM divides its weights: a block on each multiprocessor takes
// consecutive strips of one segment, whole, and all take about as many bytes.
#pragma once

#include "kernels/gemm/gpu/gemm.h"

namespace tessera::gpu {

inline constexpr int kStaticBytes = 2 << 10;  // Of shared memory, with the system's own.

// Shared memory that keeps a second block of the kernel off a multiprocessor. Blocks that launch
// early go wherever they fit, and two on one would leave another idle.
inline int exclusive_bytes(const Stream& stream) { return stream.shared_bytes / 2 + 1024; }

class BlockShares {
 public:
  // Makes one wave of blocks or, if a block would then have over `max_strips`, a whole number of
  // waves.
  BlockShares(const Stream& stream, const Gemm& gemm, int max_strips);

  int bytes() const { return bytes_; }           // The most for a block, unless a strip is more.
  int strips(const Segment& segment) const;      // For each block but the segment's last.
  int all_strips(const Segment& segment) const;  // If it is diagonal, for each y of the grid.
  int max_strips() const;

 private:
  int blocks() const;

  const Gemm& gemm_;
  int bytes_ = 0;
};

}  // namespace tessera::gpu
