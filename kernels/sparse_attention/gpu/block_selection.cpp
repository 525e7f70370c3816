#include "kernels/sparse_attention/gpu/block_selection.h"

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/sparse_attention/block_keys.h"
#include "kernels/sparse_attention/gpu/ranking.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const PoolKeysOp& op) {
  const auto& [indexer, raw_keys, batch, state, pooled] = op;
  pool_keys(device.stream(), indexer, raw_keys, own(batch), state, pooled);
}

template <>
void execute(GpuDevice& device, const SelectBlocksOp& op) {
  const auto& [indexer, raw_queries, batch, pooled, cache, memory, selected] = op;
  selected = {};
  Stream& stream = device.stream();
  // A graph is replayed at any depth, so in decode every token selects.
  const int dense_length = stream.decodes() ? 0 : indexer.capacity();
  if (own(batch).longest_sequence <= dense_length) return;
  const int tokens = raw_queries.rows;
  const SelectionWorkspace workspace(indexer, tokens, memory);
  const HalfRows queries{.values = static_cast<uint16_t*>(workspace.queries),
                         .rows = tokens,
                         .stride = indexer.heads * kPooledKeySize};
  rope_queries(stream, indexer, raw_queries, own(batch), queries);
  const BlockKernels* kernels = device.kernels().blocks;
  const bool fast = kernels != nullptr && indexer.heads <= kMaxScoredHeads;
  choose_rows(stream, fast ? kernels->score : score_scalar,
              {own(batch), queries, Slice{.cols = indexer.heads}, pooled,
               Scores{.ratio = indexer.ratio, .top = indexer.top}},
              workspace.blocks, workspace.block_counts);
  device.run(
      ListKeysOp{{workspace.blocks, workspace.block_counts, tokens, indexer.top, indexer.ratio},
                 batch,
                 workspace.rows,
                 workspace.counts});
  selected = {cache, 1, workspace.rows, workspace.counts, indexer.capacity(), dense_length};
}

template <>
void execute(GpuDevice& device, const ListKeysOp& op) {
  const auto& [chosen, batch, rows, counts] = op;
  prepare_lists(device.stream(), chosen, own(batch), rows, counts);
}

}  // namespace tessera::gpu
