#include "kernels/attention/gpu/attention.h"

#include <algorithm>
#include <span>

#include "kernels/device/gpu/kernel_set.h"
#include "kernels/sparse_attention/gpu/block_selection.h"

namespace tessera::gpu {
namespace {

// Enough for one token to fill the card. A gathered split takes a warp, and any other a block.
constexpr int kMaxGatheredSplits = 128;
static_assert(kMaxGatheredSplits <= kMaxKvSplits);
constexpr int kMaxTokenSplits = 32;

// Dense attention for the tiles with a token that keeps every key. The longest tiles come first, so
// few others are among them, and the kernel for selections then overwrites those.
void attend_dense_rows(Stream& stream, const KernelSet& kernels, Attention a) {
  const std::span tiles(a.batch.host_prefill, a.batch.prefill_count);
  const auto first = std::ranges::find_if(tiles, [&](const QueryTile& tile) {
    return a.position(tile, 0) < a.options.selected.dense_length;
  });
  if (first == tiles.end()) return;
  a.batch.prefill += first - tiles.begin();
  a.batch.prefill_count = static_cast<int>(tiles.end() - first);
  a.options.selected = {};
  kernels.attend_prefill(stream, a);
}

// The same selection for some of its rows.
Attention some_rows(Attention a, int first, int count) {
  for (HalfRows* x : {&a.queries, &a.out})
    *x = {x->row_scales + first, x->row(first), count, x->stride};
  a.batch.rows += first;
  if (SelectedKeys& selected = a.options.selected; selected.rows != nullptr) {
    selected.rows += static_cast<size_t>(first) * selected.capacity;
    selected.counts += first;
  }
  if (a.options.cos_sin != nullptr) a.options.cos_sin += static_cast<size_t>(first) * kRopeColumns;
  return a;
}

// A token's splits follow from its own list. A wide pass goes in groups of rows whose partial
// results fit the scratch.
void decode_selected(Stream& stream, const KernelSet& kernels, Attention a) {
  const HeadShape& shape = a.batch.shape;
  const SelectedKeys& selected = a.options.selected;
  const bool gathers = can_gather(stream, kernels, a);
  const size_t split_bytes = sizeof(float) * a.batch.row_tiles() * shape.kv_heads *
                             a.batch.split_kv_queries * partial_floats(shape.size);
  const auto capacity = static_cast<int>(kMinScratchBytes / split_bytes);
  a.batch.partial = static_cast<float*>(stream.scratch);
  a.token_splits = std::min(gathers ? kMaxGatheredSplits : kMaxTokenSplits, capacity);
  // Leaving out splits that no list can reach changes no KeyList::split_keys().
  const int longest_list =
      selected.rows != nullptr ? selected.capacity : a.batch.longest_sequence / selected.ratio;
  a.token_splits =
      std::clamp(ceil_div(shape.window + longest_list, kMinSplitKeys), 1, a.token_splits);

  const int rows = a.queries.rows;
  const int group = ceil_div(rows, ceil_div(rows, capacity / a.token_splits));
  for (int first = 0; first < rows; first += group) {
    const Attention part = some_rows(a, first, std::min(group, rows - first));
    if (gathers)
      attend_gathered(stream, kernels, part);
    else
      kernels.attend_selected_splits(stream, part);
    merge_splits(stream, part);
  }
}

void attend_selected(Stream& stream, const KernelSet& kernels, const Attention& a) {
  if (stream.decodes()) return decode_selected(stream, kernels, a);
  attend_dense_rows(stream, kernels, a);
  if (can_gather(stream, kernels, a)) return attend_gathered(stream, kernels, a);
  kernels.attend_selected(stream, a);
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
