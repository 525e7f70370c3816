// How a GPU's kernels hand work to the CPU and take its results, with no call on the host. A graph
// can therefore hold both, and a layer that has nothing for the CPU waits for nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/gemm/gpu/gemm.h"

namespace tessera::gpu {

struct CpuRequest {
  int32_t weight = 0;  // Its number with the CpuWorker.
  int32_t rows = 0;
  int32_t cols = 0;       // Of the input.
  int32_t first_col = 0;  // Of a matrix's result. The GPU computes those before.
};

// All but `tickets` is pinned host memory. One request is open at a time.
struct Mailbox {
  struct Header {
    alignas(128) uint32_t posted;  // Counts requests. The rest is written before it.
    CpuRequest request;
    alignas(128) uint32_t answered;  // Catches up once `output` is written.
  };
  struct Tickets {
    uint32_t posted;
    uint32_t is_open;  // Whether the last kernel that could post did so.
  };

  Header* header = nullptr;
  float* input = nullptr;
  float* output = nullptr;
  int32_t* experts = nullptr;  // With `weights`, the Routes of a layer of experts.
  float* weights = nullptr;
  Tickets* tickets = nullptr;
};

void post(Stream& stream, const Mailbox& box, const CpuRequest& request, const HalfRows& x);

// Waits for the answer to the open request, if there is one. Its `cols` columns go to `out`, from
// `first_col` on. A gated answer is already activated, and `x` is its input.
void collect(Stream& stream, const Mailbox& box, const HalfRows& x, int first_col, int cols,
             const Output& out);

}  // namespace tessera::gpu
