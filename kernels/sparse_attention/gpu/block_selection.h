// Flash-Next's block selection on a GPU, with the matrix kernels for it and for its attention.
#pragma once

#include <cstdint>

#include "kernels/sparse_attention/block_ops.h"
#include "kernels/sparse_attention/gpu/compressor.h"

namespace tessera::gpu {

struct Attention;

inline constexpr int kMostScoredHeads = 4;  // On the matrix units.

// Gathered attention gives each warp a tile of query heads, which it keeps in shared memory.
inline constexpr int kGatherLanes = 32;
inline constexpr int kMostGatherWarps = 8;
constexpr int gather_warp_bytes(int head_size) { return kNarrowQueries * 2 * head_size; }

using GatherKernel = void (*)(Attention);

struct BlockKernels {
  void (*score)(Queue&, const Scoring&);
  GatherKernel (*gather)(int head_size, bool quantised);
};

const BlockKernels* mma_blocks();
const BlockKernels* rdna3_blocks();
const BlockKernels* rdna4_blocks();

void pool_keys(Queue& queue, const BlockIndexer& indexer, Slice raw_keys, const BatchView& batch,
               StateLayer state, KvLayer pooled);
void turn_queries(Queue& queue, const BlockIndexer& indexer, Slice raw_queries,
                  const BatchView& batch, const HalfRows& out);
void prepare_lists(Queue& queue, const ChosenBlocks& chosen, const BatchView& batch, int32_t* rows,
                   int32_t* counts);

// Runs attention with a selection, unless the set, the shape or the shared memory rules that out.
bool try_gathered_attention(Queue& queue, const KernelSet& kernels, Attention attention);

// For the self-check. Throws if these kernels choose or attend otherwise than the portable ones.
void try_blocks(GpuDevice& device, const KernelSet& kernels);

}  // namespace tessera::gpu
