// When attention_gathered.cuh takes a selection, and how its warps are laid over the card.
#include <algorithm>

#include "kernels/attention/gpu/attention.h"
#include "kernels/device/gpu/kernel_set.h"
#include "kernels/sparse_attention/gpu/block_selection.h"

namespace tessera::gpu {
namespace {

constexpr int kMaxSplitTokens = 256;
constexpr int kMinSplitKeys = 32;

bool can_gather(const Stream& stream, const Attention& a) {
  const HeadShape& shape = a.batch.shape;
  const SelectedKeys& selected = a.options.selected;
  return (shape.size == 128 || shape.size == 256) && shape.window == 0 && selected.ratio == 1 &&
         selected.rows != nullptr && a.options.cos_sin == nullptr &&
         gather_warp_bytes(shape.size) <= stream.shared_bytes;
}

// The batch's buffer holds a few tokens' partial results. For more, use the stream's scratch.
void use_scratch_for_splits(const Stream& stream, BatchView& batch) {
  const size_t split_bytes =
      sizeof(float) * batch.shape.kv_heads * kSplitKvQueries * partial_floats(batch.shape.size);
  const auto capacity = static_cast<int>(kMinScratchBytes / split_bytes);
  const bool allowed = batch.partial_capacity > 0;  // Invariant kernels split nothing.
  if (!allowed || stream.scratch == nullptr || capacity <= batch.partial_capacity) return;
  batch.partial = static_cast<float*>(stream.scratch);
  batch.partial_capacity = capacity;
}

// The splits of each token's list: as many as fill the card once, or 0 to leave the lists whole.
int token_splits(const Stream& stream, const Attention& a) {
  if (a.queries.rows > kMaxSplitTokens) return 0;
  const int tiles = a.token_tiles(kSplitKvQueries);
  const int wanted = kMaxGatherWarps * stream.multiprocessors / (tiles * a.batch.shape.kv_heads);
  const int useful = ceil_div(a.options.selected.capacity, kMinSplitKeys);
  return std::min(std::max(std::min(wanted, useful), 1), a.batch.partial_capacity / tiles);
}

}  // namespace

bool try_gathered_attention(Stream& stream, const KernelSet& kernels, Attention a) {
  if (kernels.blocks == nullptr || !can_gather(stream, a)) return false;
  use_scratch_for_splits(stream, a.batch);
  a.token_splits = token_splits(stream, a);
  const HeadShape shape = a.batch.shape;
  const int warps = a.token_tiles(kSplitKvQueries) * std::max(a.token_splits, 1);
  const int warp_bytes = gather_warp_bytes(shape.size);
  const int block_warps = std::min({ceil_div(warps * shape.kv_heads, stream.multiprocessors),
                                    stream.shared_bytes / warp_bytes, kMaxGatherWarps});
  const Grid grid{dim3(ceil_div(warps, block_warps), shape.kv_heads), block_warps * kGatherLanes,
                  block_warps * warp_bytes, Grid::Prefer::kCache};
  const GatherKernel kernel =
      kernels.blocks->gather(shape.size, is_quantised(a.options.selected.cache));
  stream.note(a.token_splits == 0 ? "attention/gathered-mma" : "attention/gathered-mma-split");
  stream.launch(kernel, grid, a);
  if (a.token_splits > 0) merge_splits(stream, a);
  return true;
}

}  // namespace tessera::gpu
