// From an indexer's queries to each token's best rows, in a bounded scratch.
#pragma once

#include <cstdint>

#include "kernels/sparse_attention/gpu/compressor.h"

namespace tessera::gpu {

// Of `scoring.out`, only the ratio and the top are read. Weights without data are all 1, to the
// kernels that SelectBlocksOp uses.
void choose_rows(Stream& stream, void (*score)(Stream&, const Scoring&), Scoring scoring,
                 int32_t* rows, int32_t* counts);

}  // namespace tessera::gpu
