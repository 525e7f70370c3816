// What all attention kernels share: a token's list of keys, and the output's epilogue.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/attention/gpu/attention.h"

namespace tessera::gpu {

// With a selection, a tile is up to `queries` heads of one token, and is not planned on the host.
GPU_INLINE QueryTile token_tile(const BatchView& batch, int index, int queries) {
  const int token_tiles = ceil_div(batch.group(), queries);
  const int first = index % token_tiles * queries;
  return {.span_row = index / token_tiles,
          .span_position = batch.rows[index / token_tiles].position,
          .first_query = first,
          .queries = min(batch.group() - first, queries)};
}

// The keys of one token: its window, then its selection. It reads what the step's kernels write, so
// it must follow await_inputs().
class KeyList {
 public:
  static constexpr int kRun = 16;  // Splits start at multiples of this.
  static_assert(kMinSplitKeys % kRun == 0);

  struct Row {
    CacheBlock block;
    int slot;
  };

  GPU_INLINE KeyList(const Attention& a, const QueryTile& tile) : a_(a), row_(tile.span_row) {
    const SelectedKeys& selected = a.options.selected;
    const int seen = tile.span_position + 1;
    in_window_ = min(seen, a.batch.shape.window);
    count_ =
        in_window_ + (selected.rows != nullptr ? selected.counts[row_] : seen / selected.ratio);
  }

  GPU_INLINE int count() const { return count_; }

  // The keys in each split. A short list leaves the last splits empty.
  GPU_INLINE int split_keys() const {
    return max(round_up(ceil_div(count_, a_.token_splits), kRun), int{kMinSplitKeys});
  }

  GPU_INLINE Row find(int index, bool values, int kv_head) const {
    const BatchView& batch = a_.batch;
    const RowPlace place = batch.rows[row_];
    if (index < in_window_) {
      const int position = place.position + 1 - in_window_ + index;
      const int page = batch.pages[batch.spans[place.span].window_table + position / kPageTokens];
      return {{a_.cache, values, batch.shape, page, kv_head}, position % kPageTokens};
    }
    const SelectedKeys& selected = a_.options.selected;
    int row = index - in_window_;
    if (selected.rows != nullptr)
      row = selected.rows[static_cast<size_t>(row_) * selected.capacity + row];
    const int page =
        batch.pages[batch.spans[place.span].page_table + page_of_row(row, selected.ratio)];
    return {{selected.cache, values, batch.shape, page, kv_head, page_rows(selected.ratio)},
            slot_of_row(row, selected.ratio)};
  }

  // For f16 rows that are key and value at once. Past the end, an address that can be read.
  GPU_INLINE const uint16_t* halves(int index, int kv_head) const {
    if (index >= count_) return a_.queries.values;
    const Row row = find(index, false, kv_head);
    return row.block.halves(row.slot * row.block.size);
  }

 private:
  const Attention& a_;
  int row_, in_window_, count_;
};

// Four values of a Q8_0 or Q4_0 cache as f16, from the word that has the code of `column`.
GPU_INLINE uint2 expand_word(TensorType type, uint32_t word, unsigned column, __half2 scale) {
  const bool narrow = type == TensorType::Q4_0;
  const uint32_t bytes = narrow ? word >> nibble_shift(column) & 0x0f0f0f0f : word ^ 0x80808080;
  const auto pair = [&](int first) {
    const __half2 levels = minus(biased_halves(bytes, first, first + 1), narrow ? 1032 : 1152);
    return bits_as<uint32_t>(__hmul2(levels, scale));
  };
  return {pair(0), pair(2)};
}

// Writes the sixteen values from `column` on as two chunks of f16.
GPU_INLINE void expand_codes(TensorType type, Words<4> codes, unsigned column, __half scale,
                             uint8_t* first, uint8_t* second) {
  uint2 halves[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    halves[i] = expand_word(type, codes.at[i], column, __half2half2(scale));
  store(first, uint4{halves[0].x, halves[0].y, halves[1].x, halves[1].y});
  store(second, uint4{halves[2].x, halves[2].y, halves[3].x, halves[3].y});
}

GPU_INLINE float2 unpack_bf16(uint32_t pair) {
  return {bits_as<float>(pair << 16), bits_as<float>(pair & 0xffff0000)};
}

GPU_INLINE Words<4> bf16_to_halves(Words<4> pairs) {
#pragma unroll
  for (uint32_t& pair : pairs.at) pair = pack_halves(unpack_bf16(pair).x, unpack_bf16(pair).y);
  return pairs;
}

// Calls visit(constant) for a type that has scales, so that the loop in it has no branch.
template <class Visit>
GPU_INLINE void with_scaled_type(TensorType type, Visit visit) {
  if (type == TensorType::Q8_0)
    visit(std::integral_constant<TensorType, TensorType::Q8_0>{});
  else
    visit(std::integral_constant<TensorType, TensorType::Q4_0>{});
}

// The keys that a query sees: `reach` of them, up to the last.
struct VisibleKeys {
  int last;
  unsigned reach = INT32_MAX;

  // `sees_to` is its tile's.
  GPU_INLINE static VisibleKeys from(int position, int sees_to, int window) {
    const int last = max(position, sees_to - 1);
    return {last, (window > 0 ? window : 1U << 30) + (last - position)};
  }
};

// The softmax normaliser of a query, given its largest score and its sum of weights. It counts the
// sink.
GPU_INLINE float softmax_normaliser(const Attention& a, const QueryTile& tile, int kv_head,
                                    int query, float best, float total) {
  if (a.options.sinks != nullptr)
    total += fast_exp2(a.options.sinks[a.head_index(tile, kv_head, query)] * 1.442695041F - best);
  return total == 0 ? 0 : 1 / total;
}

// A query's row of AttentionOptions::cos_sin, or null.
GPU_INLINE const float2* cos_sin_of(const Attention& a, const QueryTile& tile, int query) {
  if (a.options.cos_sin == nullptr) return nullptr;
  return reinterpret_cast<const float2*>(a.options.cos_sin) +
         static_cast<size_t>(tile.span_row + a.token(tile, query)) * (kRopeColumns / 2);
}

// Normalises two outputs, undoes their RoPE and packs them as f16. `column` is even, and counts
// from the first rotated column.
GPU_INLINE uint32_t finish_pair(float x, float y, float share, const float2* cos_sin, int column) {
  if (column < 0 || cos_sin == nullptr) return pack_halves(x * share, y * share);
  const float2 rotation = cos_sin[column / 2];
  return pack_halves((x * rotation.x + y * rotation.y) * share,
                     (y * rotation.x - x * rotation.y) * share);
}

}  // namespace tessera::gpu
