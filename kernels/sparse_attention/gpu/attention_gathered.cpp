// When attention_gathered.cuh takes a selection, and how its warps are laid over the card.
#include <algorithm>

#include "kernels/attention/gpu/attention.h"
#include "kernels/device/gpu/kernel_set.h"
#include "kernels/sparse_attention/gpu/block_selection.h"

namespace tessera::gpu {
namespace {

constexpr int kMostSplitTokens = 256;
constexpr int kLeastSplitKeys = 32;

bool can_gather(const Queue& queue, const Attention& a) {
  const HeadShape& shape = a.batch.shape;
  const SelectedKeys& selected = a.options.selected;
  return (shape.size == 128 || shape.size == 256) && shape.window == 0 && selected.ratio == 1 &&
         selected.rows != nullptr && a.options.turns == nullptr &&
         gather_warp_bytes(shape.size) <= queue.shared_bytes;
}

// The batch has room for a few tokens' partial results, and the scratch for many.
void find_room_for_splits(const Queue& queue, BatchView& batch) {
  const size_t split_bytes =
      sizeof(float) * batch.shape.kv_heads * kNarrowQueries * partial_floats(batch.shape.size);
  const auto capacity = static_cast<int>(kLeastScratchBytes / split_bytes);
  const bool allowed = batch.partial_capacity > 0;  // Invariant kernels split nothing.
  if (!allowed || queue.scratch == nullptr || capacity <= batch.partial_capacity) return;
  batch.partial = static_cast<float*>(queue.scratch);
  batch.partial_capacity = capacity;
}

// As many as fill the card once, or 0 to leave the lists whole.
int token_splits(const Queue& queue, const Attention& a) {
  if (a.queries.rows > kMostSplitTokens) return 0;
  const int tiles = a.token_tiles(kNarrowQueries);
  const int wanted = kMostGatherWarps * queue.multiprocessors / (tiles * a.batch.shape.kv_heads);
  const int useful = ceil_div(a.options.selected.capacity, kLeastSplitKeys);
  return std::min(std::max(std::min(wanted, useful), 1), a.batch.partial_capacity / tiles);
}

}  // namespace

bool try_gathered_attention(Queue& queue, const KernelSet& kernels, Attention a) {
  if (kernels.blocks == nullptr || !can_gather(queue, a)) return false;
  find_room_for_splits(queue, a.batch);
  a.token_splits = token_splits(queue, a);
  const HeadShape shape = a.batch.shape;
  const int warps = a.token_tiles(kNarrowQueries) * std::max(a.token_splits, 1);
  const int warp_bytes = gather_warp_bytes(shape.size);
  const int block_warps = std::min({ceil_div(warps * shape.kv_heads, queue.multiprocessors),
                                    queue.shared_bytes / warp_bytes, kMostGatherWarps});
  const Grid grid{dim3(ceil_div(warps, block_warps), shape.kv_heads), block_warps * kGatherLanes,
                  block_warps * warp_bytes, Grid::Prefer::kCache};
  const GatherKernel kernel =
      kernels.blocks->gather(shape.size, is_quantised(a.options.selected.cache));
  queue.note(a.token_splits == 0 ? "attention/gathered-mma" : "attention/gathered-mma-split");
  queue.launch(kernel, grid, a);
  if (a.token_splits > 0) merge_splits(queue, a);
  return true;
}

}  // namespace tessera::gpu
