// When attention_gathered.cuh takes a selection, and how its warps are laid over the card.
#include <algorithm>

#include "kernels/attention/gpu/attention.h"
#include "kernels/device/gpu/kernel_set.h"
#include "kernels/sparse_attention/gpu/block_selection.h"

namespace tessera::gpu {

bool can_gather(const Stream& stream, const KernelSet& kernels, const Attention& a) {
  const HeadShape& shape = a.batch.shape;
  const SelectedKeys& selected = a.options.selected;
  return kernels.blocks != nullptr && (shape.size == 128 || shape.size == 256) &&
         shape.window == 0 && selected.ratio == 1 && selected.rows != nullptr &&
         a.options.cos_sin == nullptr && gather_warp_bytes(shape.size) <= stream.shared_bytes;
}

void attend_gathered(Stream& stream, const KernelSet& kernels, const Attention& a) {
  const HeadShape shape = a.batch.shape;
  const int warps = a.token_tiles(kSplitKvQueries) * std::max(a.token_splits, 1);
  const int warp_bytes = gather_warp_bytes(shape.size);
  const int block_warps = std::min({ceil_div(warps * shape.kv_heads, stream.multiprocessors),
                                    stream.shared_bytes / warp_bytes, kMaxGatherWarps});
  const Grid grid{dim3(ceil_div(warps, block_warps), shape.kv_heads), block_warps * kGatherLanes,
                  block_warps * warp_bytes, Grid::Prefer::kCache};
  const GatherKernel kernel =
      kernels.blocks->gather(shape.size, needs_conversion(a.options.selected.cache));
  stream.note(a.token_splits == 0 ? "attention/gathered-mma" : "attention/gathered-mma-split");
  stream.launch(kernel, grid, a);
}

}  // namespace tessera::gpu
