#include "kernels/attention/gpu/attention.h"

#include <algorithm>

#include "kernels/device/gpu/kernel_set.h"
#include "kernels/sparse_attention/gpu/block_selection.h"

namespace tessera::gpu {
namespace {

constexpr int kMostSplitTokens = 16;
constexpr int kMostTokenSplits = 32;

void attend_selected(Queue& queue, const KernelSet& kernels, Attention a) {
  if (try_gathered_attention(queue, kernels, a)) return;
  const int tiles = a.token_tiles(kNarrowQueries);
  if (a.queries.rows > kMostSplitTokens || tiles > a.batch.partial_capacity)
    return kernels.attend_selected(queue, a);
  a.token_splits = std::min(a.batch.partial_capacity / tiles, kMostTokenSplits);
  kernels.attend_selected_splits(queue, a);
  merge_splits(queue, a);
}

}  // namespace

void attend(Queue& queue, const KernelSet& kernels, const Attention& a) {
  if (a.selects()) return attend_selected(queue, kernels, a);
  if (a.batch.wide_count > 0) kernels.attend_wide(queue, a);
  if (a.batch.narrow_count > 0) {
    kernels.attend_splits(queue, a);
    merge_splits(queue, a);
  }
}

}  // namespace tessera::gpu
