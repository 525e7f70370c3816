// How an offloaded weight's work is divided between the link and the CPU. Arithmetic only.
#pragma once

namespace tessera {

// Each row of a pass uses `top_k` of `count` weights. A dense matrix is one of one.
struct Sparsity {
  int top_k = 1;
  int count = 1;

  double share_used(int rows) const;    // Of the weights, if rows choose them at random.
  double rows_of_each(int rows) const;  // Of those that are used.
};

// Bytes of weights a second.
struct HostRates {
  double link = 0;          // To the GPU.
  double cpu_read = 0;      // Through the CPU's GEMM, for one row.
  double cpu_multiply = 0;  // The same for many rows, times their number.

  // The share of the weights to fetch, so that the link and the CPU end together.
  double link_share(Sparsity sparsity, int rows) const;

  // From this many rows on it is quicker to stream all weights ahead of their ops, which hides the
  // GPU's own work, than to fetch a share of those in use. It is `most` if never before that.
  int min_streamed_rows(Sparsity sparsity, int most) const;
};

}  // namespace tessera
