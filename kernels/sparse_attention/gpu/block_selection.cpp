#include "kernels/sparse_attention/gpu/block_selection.h"

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/sparse_attention/block_keys.h"
#include "kernels/sparse_attention/gpu/ranking.h"

namespace tessera::gpu {

template <>
void execute(GpuDevice& device, const PoolKeysOp& op) {
  const auto& [indexer, raw_keys, batch, state, pooled] = op;
  pool_keys(device.queue(), indexer, raw_keys, own(batch), state, pooled);
}

template <>
void execute(GpuDevice& device, const SelectBlocksOp& op) {
  const auto& [indexer, raw_queries, batch, pooled, cache, memory, selected] = op;
  selected = {};
  if (own(batch).longest_sequence <= indexer.capacity() && !device.is_invariant()) return;
  Queue& queue = device.queue();
  const int tokens = raw_queries.rows;
  const SelectionRoom room(indexer, tokens, memory);
  const HalfRows queries{.values = static_cast<uint16_t*>(room.queries),
                         .rows = tokens,
                         .stride = indexer.heads * kPooledKeySize};
  turn_queries(queue, indexer, raw_queries, own(batch), queries);
  const BlockKernels* kernels = device.kernels().blocks;
  const bool fast = kernels != nullptr && indexer.heads <= kMostScoredHeads;
  choose_rows(queue, fast ? kernels->score : score_scalar,
              {own(batch), queries, Slice{.cols = indexer.heads}, pooled,
               Scores{.ratio = indexer.ratio, .top = indexer.top}},
              room.blocks, room.block_counts);
  device.run(ListKeysOp{{room.blocks, room.block_counts, tokens, indexer.top, indexer.ratio},
                        batch,
                        room.rows,
                        room.counts});
  selected = {cache, 1, room.rows, room.counts, indexer.capacity()};
}

template <>
void execute(GpuDevice& device, const ListKeysOp& op) {
  const auto& [chosen, batch, rows, counts] = op;
  prepare_lists(device.queue(), chosen, own(batch), rows, counts);
}

}  // namespace tessera::gpu
