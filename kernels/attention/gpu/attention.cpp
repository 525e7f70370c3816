#include "kernels/attention/gpu/attention.h"

#include <algorithm>

#include "kernels/device/gpu/kernel_set.h"
#include "kernels/sparse_attention/gpu/block_selection.h"

namespace tessera::gpu {
namespace {

constexpr int kMaxSplitTokens = 16;
constexpr int kMaxTokenSplits = 32;

void attend_selected(Stream& stream, const KernelSet& kernels, Attention a) {
  if (try_gathered_attention(stream, kernels, a)) return;
  const int tiles = a.token_tiles(kSplitKvQueries);
  if (a.queries.rows > kMaxSplitTokens || tiles > a.batch.partial_capacity)
    return kernels.attend_selected(stream, a);
  a.token_splits = std::min(a.batch.partial_capacity / tiles, kMaxTokenSplits);
  kernels.attend_selected_splits(stream, a);
  merge_splits(stream, a);
}

}  // namespace

void attend(Stream& stream, const KernelSet& kernels, const Attention& a) {
  if (a.selects()) return attend_selected(stream, kernels, a);
  if (a.batch.prefill_count > 0) kernels.attend_prefill(stream, a);
  if (a.batch.split_kv_count > 0) {
    kernels.attend_splits(stream, a);
    merge_splits(stream, a);
  }
}

}  // namespace tessera::gpu
