// Flash-Next's block selection on a GPU, with the matrix kernels for it and for its attention.
#pragma once

#include <cstdint>

#include "kernels/sparse_attention/block_ops.h"
#include "kernels/sparse_attention/gpu/compressor.h"

namespace tessera::gpu {

struct Attention;

inline constexpr int kMaxScoredHeads = 4;  // On the matrix units.

// Gathered attention gives each warp a tile of query heads, which it keeps in shared memory.
inline constexpr int kGatherLanes = 32;
inline constexpr int kMaxGatherWarps = 8;
constexpr int gather_warp_bytes(int head_size) { return kSplitKvQueries * 2 * head_size; }

using GatherKernel = void (*)(Attention);

struct BlockKernels {
  void (*score)(Stream&, const Scoring&);
  GatherKernel (*gather)(int head_size, bool converts);
};

const BlockKernels* mma_blocks();
const BlockKernels* rdna3_blocks();
const BlockKernels* rdna4_blocks();

void pool_keys(Stream& stream, const BlockIndexer& indexer, Slice raw_keys, const BatchView& batch,
               StateLayer state, KvLayer pooled);
void rope_queries(Stream& stream, const BlockIndexer& indexer, Slice raw_queries,
                  const BatchView& batch, const HalfRows& out);
void prepare_lists(Stream& stream, const ChosenBlocks& chosen, const BatchView& batch,
                   int32_t* rows, int32_t* counts);

// Whether the set, the shape and the shared memory allow gathered attention.
bool can_gather(const Stream& stream, const KernelSet& kernels, const Attention& attention);
// With Attention::token_splits, it leaves partial results to be merged.
void attend_gathered(Stream& stream, const KernelSet& kernels, const Attention& attention);

// For the self-test. Throws if these kernels choose or attend otherwise than the portable ones.
void test_block_selection(GpuDevice& device, const KernelSet& kernels);

}  // namespace tessera::gpu
