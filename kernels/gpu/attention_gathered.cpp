// When attention_gathered.cuh takes a selection, and how its warps are laid over the card.
#include <algorithm>
#include <cstdlib>

#include "kernels/gpu/attention.h"
#include "kernels/gpu/block_selection.h"
#include "kernels/gpu/kernel_set.h"

namespace tessera::gpu {
namespace {

int knob(const char* name, int value) {
  const char* s = getenv(name);
  return s ? atoi(s) : value;
}  // KNOB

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
  if (queue.scratch == nullptr || capacity <= batch.partial_capacity) return;
  batch.partial = static_cast<float*>(queue.scratch);
  batch.partial_capacity = capacity;
}

// As many as fill the card once, or 0 to leave the lists whole.
int token_splits(const Queue& queue, const Attention& a) {
  if (a.queries.rows > kMostSplitTokens) return 0;
  const int tiles = a.token_tiles(kNarrowQueries);
  const int wanted = knob("BLK_WANTED", kMostGatherWarps) * queue.multiprocessors /
                     (tiles * a.batch.shape.kv_heads);
  const int useful = ceil_div(a.options.selected.capacity, knob("BLK_KEYS", kLeastSplitKeys));
  return std::min(std::max(std::min(wanted, useful), 1), a.batch.partial_capacity / tiles);
}

// Queue::launch() gives a kernel as much shared memory as there is, which leaves little for L1.
void launch_with_large_cache(Queue& queue, GatherKernel kernel, Grid grid, Attention a) {
#ifdef TESSERA_HIP
  queue.launch(kernel, grid, a);
#else
  if (knob("BLK_L1", 1) == 0) return queue.launch(kernel, grid, a);  // KNOB
  const auto* function = reinterpret_cast<const void*>(kernel);
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kMostGatherWarps * gather_warp_bytes(a.batch.shape.size)),
        "configuring a kernel");
  cudaLaunchAttribute carveout{};
  carveout.id = cudaLaunchAttributePreferredSharedMemoryCarveout;
  carveout.val.sharedMemCarveout = knob("BLK_CARVE", cudaSharedmemCarveoutMaxL1);
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = queue.stream,
                                  .attrs = &carveout,
                                  .numAttrs = 1};
  void* args[] = {&a};
  check(cudaLaunchKernelExC(&config, function, args), "launching a kernel");
#endif
}

}  // namespace

bool try_gathered_attention(Queue& queue, const KernelSet& kernels, Attention a) {
  if (kernels.blocks == nullptr || !can_gather(queue, a)) return false;
  if (a.batch.partial_capacity > 0) find_room_for_splits(queue, a.batch);  // Or it forbids them.
  a.token_splits = token_splits(queue, a);
  const HeadShape shape = a.batch.shape;
  const int warps = a.token_tiles(kNarrowQueries) * std::max(a.token_splits, 1);
  const int warp_bytes = gather_warp_bytes(shape.size);
  const int block_warps =
      std::min({ceil_div(warps * shape.kv_heads, queue.multiprocessors),
                queue.shared_bytes / warp_bytes, knob("BLK_WARPS", kMostGatherWarps)});
  const Grid grid{dim3(ceil_div(warps, block_warps), shape.kv_heads), block_warps * kGatherLanes,
                  block_warps * warp_bytes};
  const GatherKernel kernel =
      kernels.blocks->gather(shape.size, is_quantised(a.options.selected.cache));
  if (a.token_splits == 0) {
    queue.note("attention/gathered-mma");
    launch_with_large_cache(queue, kernel, grid, a);
  } else {
    queue.note("attention/gathered-mma-split");
    if (knob("BLK_L1", 1) == 2)
      launch_with_large_cache(queue, kernel, grid, a);
    else  // KNOB
      queue.launch(kernel, grid, a);
    merge_splits(queue, a);
  }
  return true;
}

}  // namespace tessera::gpu
