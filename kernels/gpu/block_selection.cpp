#include "kernels/gpu/block_selection.h"

#include "kernels/block_keys.h"
#include "kernels/gpu/batch.h"
#include "kernels/gpu/gpu_device.h"
#include "kernels/gpu/ranking.h"

namespace tessera::gpu {
namespace {

const BatchView& own(const Batch& batch) { return static_cast<const GpuBatch&>(batch).view(); }

class GpuBlocks final : public BlockOps {
 public:
  explicit GpuBlocks(GpuDevice& device) : device_(device) {}

  void pool_keys(const BlockIndexer& indexer, Slice raw_keys, const Batch& batch, StateLayer state,
                 KvLayer pooled) override {
    gpu::pool_keys(device_.queue(), indexer, raw_keys, own(batch), state, pooled);
  }

  SelectedKeys select(const BlockIndexer& indexer, Slice raw_queries, const Batch& batch,
                      KvLayer pooled, KvLayer cache, void* memory) override {
    if (own(batch).longest_sequence <= indexer.capacity() && !device_.is_invariant()) return {};
    Queue& queue = device_.queue();
    const int tokens = raw_queries.rows;
    const SelectionRoom room(indexer, tokens, memory);
    const HalfRows queries{.values = static_cast<uint16_t*>(room.queries),
                           .rows = tokens,
                           .stride = indexer.heads * kPooledKeySize};
    turn_queries(queue, indexer, raw_queries, own(batch), queries);
    const BlockKernels* kernels = device_.kernels().blocks;
    const bool fast = kernels != nullptr && indexer.heads <= kMostScoredHeads;
    choose_rows(queue, fast ? kernels->score : score_scalar,
                {own(batch), queries, Slice{.cols = indexer.heads}, pooled,
                 Scores{.ratio = indexer.ratio, .top = indexer.top}},
                room.blocks, room.block_counts);
    prepare({room.blocks, room.block_counts, tokens, indexer.top, indexer.ratio}, batch, room.rows,
            room.counts);
    return {cache, 1, room.rows, room.counts, indexer.capacity()};
  }

  void prepare(const ChosenBlocks& chosen, const Batch& batch, int32_t* rows,
               int32_t* counts) override {
    prepare_lists(device_.queue(), chosen, own(batch), rows, counts);
  }

 private:
  GpuDevice& device_;
};

}  // namespace

std::shared_ptr<BlockOps> block_ops(GpuDevice& device) {
  return std::make_shared<GpuBlocks>(device);
}

}  // namespace tessera::gpu
