// Portable attention, which every faster kernel must agree with, and the merge of split keys.
//
// Work      One block for each query tile and KV head. A warp takes one query at a time through a
//           key tile, its lanes spread over the head's width.
// Numerics  All in f32, with an online softmax. Splits merge in a fixed order.
#include "kernels/attention/gpu/attention.cuh"
#include "kernels/device/gpu/kernel_set.h"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 16;
constexpr int kMergedColumns = 128;  // The most for one block of merge_kernel.
constexpr int kMergedAtOnce = 9;     // Partial results that one warp loads together.

// One query's running result, over kColumns of its head. Lane l has columns kValues * l and on.
template <int kColumns>
struct Running {
  static constexpr int kValues = kColumns / kWarp;

  float out[kValues] = {};
  float best = kNoScore;
  float total = 0;

  GPU_INLINE void add(const float* values, float score, float weight) {
    const float new_best = fmaxf(best, score);
    const float old_share = fast_exp2(best - new_best);
    const float new_share = fast_exp2(score - new_best);
#pragma unroll
    for (int i = 0; i < kValues; ++i) out[i] = out[i] * old_share + values[i] * new_share;
    total = total * old_share + weight * new_share;
    best = new_best;
  }

  // Adds partial_at(i) for i from `first` up to `end`. Several are read at
  // once, as the time goes into waiting for them.
  template <class PartialAt>
  GPU_INLINE void add_partials(int first, int end, int column, int size, PartialAt partial_at) {
#pragma unroll 1
    for (; first < end; first += kMergedAtOnce) {
      Words<kValues> values[kMergedAtOnce];
      float2 states[kMergedAtOnce];
      float new_best = best;
#pragma unroll
      for (int n = 0; n < kMergedAtOnce; ++n) {
        const float* partial = partial_at(min(first + n, end - 1));
        values[n] = load<Words<kValues>>(partial + column + lane_id() * kValues);
        states[n] = load<float2>(partial + size);
        new_best = fmaxf(new_best, states[n].x);
      }
      const float kept = fast_exp2(best - new_best);
      best = new_best;
      total *= kept;
#pragma unroll
      for (float& value : out) value *= kept;
#pragma unroll
      for (int n = 0; n < kMergedAtOnce; ++n) {
        const float share = first + n < end ? fast_exp2(states[n].x - best) : 0;
        total += share * states[n].y;
#pragma unroll
        for (int i = 0; i < kValues; ++i) out[i] += share * bits_as<float>(values[n].at[i]);
      }
    }
  }

  GPU_INLINE void write_partial(float* partial) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) partial[lane_id() * kValues + i] = out[i];
    if (lane_id() == 0) partial[kColumns] = best, partial[kColumns + 1] = total;
  }

  GPU_INLINE void write_output(const Attention& a, const QueryTile& tile, int kv_head, int query,
                               int size = kColumns, int first_column = 0) const {
    const int column = first_column + lane_id() * kValues;
    uint16_t* target = a.head(a.out, tile, kv_head, query, size) + column;
    const float share = softmax_normaliser(a, tile, kv_head, query, best, total);
    const float2* cos_sin = cos_sin_of(a, tile, query);
#pragma unroll
    for (int i = 0; i < kValues; i += 2)
      store(target + i,
            finish_pair(out[i], out[i + 1], share, cos_sin, column + i + kRopeColumns - size));
    if (column == 0) a.set_row_scale(tile, kv_head, query);
  }
};

template <int kValues>
GPU_INLINE void read_share(const uint16_t* head, float (&values)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; i += 2) {
    const float2 pair = unpack_halves(load<uint32_t>(head + lane_id() * kValues + i));
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
}

template <int kValues>
GPU_INLINE void read_share(const CacheBlock& block, int slot, float (&values)[kValues]) {
  if (block.type == TensorType::F16) return read_share(block.halves(slot * block.size), values);
  const int first = slot * block.size + lane_id() * kValues;  // A lane's values share a scale.
  if (block.type == TensorType::BF16) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = unpack_bf16(block.halves(first)[i]).x;
    return;
  }
  const float scale = from_half(*block.scale(first));
  const int8_t* codes = block.codes(first);
  if (block.type == TensorType::Q8_0) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = scale * codes[i];
    return;
  }
#pragma unroll
  for (int i = 0; i < kValues; ++i)
    values[i] = scale * ((codes[i] >> nibble_shift(first) & 15) - 8);
}

// One query's online softmax over its keys.
template <int kSize>
class Query : public Running<value_size(kSize)> {
 public:
  GPU_INLINE Query(const Attention& a, const QueryTile& tile, int query) : scale_(a.log2_scale) {
    read_share(a.head(a.queries, tile, blockIdx.y, query), q_);
  }

  GPU_INLINE void attend(const CacheBlock& keys, const CacheBlock& values, int slot) {
    float row[kSize / kWarp];
    read_share(keys, slot, row);
    float score = 0;
#pragma unroll
    for (int i = 0; i < kSize / kWarp; ++i) score += q_[i] * row[i];
    float value[value_size(kSize) / kWarp];
    read_share(values, slot, value);
    this->add(value, warp_reduce(score, Sum{}) * scale_, 1);
  }

  // To a split's partial result or, if that is negative, to the output.
  GPU_INLINE void write(const Attention& a, const QueryTile& tile, int query, int split) const {
    if (split >= 0)
      this->write_partial(a.partial(tile, split, blockIdx.y, query));
    else
      this->write_output(a, tile, blockIdx.y, query);
  }

 private:
  float scale_;
  float q_[kSize / kWarp];
};

template <int kSize>
GPU_INLINE void attend_pages(const Attention& a, const QueryTile& tile, int split) {
  if (a.key_tiles_loaded != nullptr && threadIdx.x == 0 && tile.queries > 0)
    atomicAdd(a.key_tiles_loaded,
              1ULL * max(tile.end - tile.begin, 0) * (split >= 0 ? a.rows_in_split(tile) : 1));
  for (int index = warp_id(); index < tile.queries; index += kWarps) {
    Query<kSize> query(a, tile, index);
    const int position = a.position(tile, index);
    for (int key_tile = tile.begin; key_tile < tile.end; ++key_tile) {
      const int page = a.batch.pages[tile.page_table + key_tile];
      const CacheBlock keys(a.cache, false, a.batch.shape, page, blockIdx.y);
      const CacheBlock values(a.cache, true, a.batch.shape, page, blockIdx.y);
      const int start = key_tile * kPageTokens;
      for (int slot = max(first_key(position, a.batch.shape.window) - start, 0);
           slot < min(kPageTokens, max(position + 1, tile.sees_to) - start); ++slot)
        query.attend(keys, values, slot);
    }
    query.write(a, tile, index, split);
  }
}

template <int kSize>
__global__ void __launch_bounds__(kWarps* kWarp, 1) paged_kernel(Attention a, bool split) {
  begin_kernel();
  for (int index = blockIdx.x;; index += gridDim.x) {
    const QueryTile tile = (split ? a.batch.splits : a.batch.prefill)[index];
    attend_pages<kSize>(a, tile, split ? index : -1);
    if (!split || tile.queries == 0) return;
  }
}

template <int kSize>
__global__ void __launch_bounds__(kWarps* kWarp) selected_kernel(Attention a, bool split) {
  static_assert(kWarps == kSplitKvQueries);
  begin_kernel();
  const QueryTile tile =
      token_tile(a.batch, split ? blockIdx.x / a.token_splits : blockIdx.x, kWarps);
  if (warp_id() >= tile.queries || tile.span_position < a.options.selected.dense_length) return;
  const KeyList list(a, tile);
  const int begin = split ? blockIdx.x % a.token_splits * list.split_keys() : 0;
  const int end = split ? min(begin + list.split_keys(), list.count()) : list.count();
  Query<kSize> query(a, tile, warp_id());
  for (int index = begin; index < end; ++index) {
    const KeyList::Row key = list.find(index, false, blockIdx.y);
    query.attend(key.block, list.find(index, true, blockIdx.y).block, key.slot);
  }
  query.write(a, tile, warp_id(), split ? static_cast<int>(blockIdx.x) : -1);
}

// Merges split-KV partial results: one block for kColumns of each query. Its warps merge groups of
// splits, and the first then merges the groups, so the order does not depend on how many there are.
template <int kColumns>
__global__ void __launch_bounds__(kWarps* kWarp, 2) merge_kernel(Attention a) {
  auto* of_group = reinterpret_cast<float(*)[partial_floats(kColumns)]>(dynamic_shared());
  static_assert(kMaxKvSplits / kMergedAtOnce * sizeof *of_group <= 64 << 10, "LDS has 64 KiB");
  const int size = kColumns < kMergedColumns ? kColumns : value_size(a.batch.shape.size);
  QueryTile tile =
      a.selects() ? token_tile(a.batch, blockIdx.x, kSplitKvQueries) : a.batch.split_kv[blockIdx.x];
  const int kv_head = blockIdx.y;
  const int query = blockIdx.z / (size / kColumns);
  const int column = blockIdx.z % (size / kColumns) * kColumns;
  const int warps = blockDim.x / kWarp;
  begin_kernel();
  if (query >= tile.queries) return;
  if (a.selects()) {
    const KeyList list(a, tile);
    tile.begin = blockIdx.x * a.token_splits;
    tile.end = tile.begin + ceil_div(list.count(), list.split_keys());
  }

  const int groups = ceil_div(tile.end - tile.begin, kMergedAtOnce);
  Running<kColumns> running;
  for (int group = warp_id(); group < groups; group += warps) {
    const int first = tile.begin + group * kMergedAtOnce;
    running = {};
    running.add_partials(first, min(first + kMergedAtOnce, tile.end), column, size,
                         [&](int split) { return a.partial(split, kv_head, query); });
    if (groups > 1) running.write_partial(of_group[group]);
  }
  __syncthreads();
  if (warp_id() != 0) return;
  if (groups > 1) {
    running = {};
    running.add_partials(0, groups, 0, kColumns, [&](int group) { return of_group[group]; });
  }
  running.write_output(a, tile, kv_head, query, size, column);
}

void launch(Stream& stream, const Attention& a, int tiles, bool split) {
  stream.note(a.selects() ? "attention/selected-scalar" : "attention/scalar");
  with_key_size(a.batch.shape.size, [&](auto size) {
    stream.launch(a.selects() ? selected_kernel<value_size(size())> : paged_kernel<size()>,
                  {dim3(tiles, a.batch.shape.kv_heads), kWarps * kWarp}, a, split);
  });
}

}  // namespace

void attend_prefill_scalar(Stream& stream, const Attention& a) {
  launch(stream, a, a.batch.prefill_count, false);
}

void attend_splits_scalar(Stream& stream, const Attention& a) {
  launch(stream, a, a.batch.split_blocks, true);
}

void attend_selected_scalar(Stream& stream, const Attention& a) {
  launch(stream, a, a.token_tiles(kSplitKvQueries), false);
}

void attend_selected_splits_scalar(Stream& stream, const Attention& a) {
  launch(stream, a, a.token_tiles(kSplitKvQueries) * a.token_splits, true);
}

void merge_splits(Stream& stream, const Attention& a) {
  const BatchView& batch = a.batch;
  const int tiles = a.selects() ? a.token_tiles(kSplitKvQueries) : batch.split_kv_count;
  const int splits = a.selects() ? a.token_splits : batch.max_splits;
  const int queries = batch.split_kv_queries;
  const int columns = std::min(batch.shape.size, kMergedColumns);
  const dim3 blocks(tiles, batch.shape.kv_heads, queries * value_size(batch.shape.size) / columns);
  // Many rows fill the card with a warp for each block.
  const int spare = 16 * stream.multiprocessors / static_cast<int>(blocks.x * blocks.y * blocks.z);
  const int groups = ceil_div(splits, kMergedAtOnce), warps = std::clamp(spare, 1, groups);
  stream.launch(columns == kMergedColumns ? merge_kernel<kMergedColumns> : merge_kernel<64>,
                {blocks, warps * kWarp, groups * partial_floats(columns) * int{sizeof(float)}}, a);
}

}  // namespace tessera::gpu
