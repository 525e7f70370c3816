// Portable attention, which every faster kernel must agree with, and the merge of split keys.
//
// Work      One block for each query tile and KV head. A warp takes one query at a time through a
//           key tile, its lanes spread over the head's width.
// Numerics  All in f32, with an online softmax. Splits merge in a fixed order.
#include "kernels/gpu/attention.h"
#include "kernels/gpu/intrinsics.cuh"
#include "kernels/gpu/kernel_set.h"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 16;

// One query's running result. Lane l has columns kValues * l and on.
template <int kSize>
struct Running {
  static constexpr int kValues = kSize / kWarp;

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

  GPU_INLINE void add_partial(const float* partial) {
    add(partial + lane_id() * kValues, partial[kSize], partial[kSize + 1]);
  }

  GPU_INLINE void write_partial(float* partial) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) partial[lane_id() * kValues + i] = out[i];
    if (lane_id() == 0) partial[kSize] = best, partial[kSize + 1] = total;
  }

  GPU_INLINE void write_output(const Attention& a, const QueryTile& tile, int kv_head,
                               int query) const {
    uint16_t* head = a.head(a.out, tile, kv_head, query) + lane_id() * kValues;
#pragma unroll
    for (int i = 0; i < kValues; i += 2)
      store(head + i, pack_halves(out[i] / total, out[i + 1] / total));
    if (lane_id() == 0) a.set_unit(tile, kv_head, query);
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
  if (!block.quantised) return read_share(block.halves(slot * block.size), values);
  const int index = slot * block.size + lane_id() * kValues;
#pragma unroll
  for (int i = 0; i < kValues; ++i)
    values[i] = from_half(*block.scale(index)) * block.codes(index)[i];
}

template <int kSize, bool kSplit>
__global__ void __launch_bounds__(kWarps* kWarp) attention_kernel(Attention a) {
  constexpr int kValues = kSize / kWarp;
  begin_kernel();
  const int kv_head = blockIdx.y;
  const QueryTile tile = (kSplit ? a.batch.splits : a.batch.wide)[blockIdx.x];
  for (int query = warp_id(); query < tile.queries; query += kWarps) {
    float q[kValues], k[kValues], v[kValues];
    read_share(a.head(a.queries, tile, kv_head, query), q);
    Running<kSize> running;
    for (int index = tile.begin; index < tile.end; ++index) {
      const int page = a.batch.pages[tile.page_table + index];
      const CacheBlock keys(a.cache, false, a.batch.shape, page, kv_head);
      const CacheBlock values(a.cache, true, a.batch.shape, page, kv_head);
      if (a.key_tiles_loaded != nullptr && query == 0 && lane_id() == 0)
        atomicAdd(a.key_tiles_loaded, 1ULL);
      const int visible = min(kPageTokens, a.position(tile, query) + 1 - index * kPageTokens);
      for (int slot = 0; slot < visible; ++slot) {
        read_share(keys, slot, k);
        read_share(values, slot, v);
        float score = 0;
#pragma unroll
        for (int i = 0; i < kValues; ++i) score += q[i] * k[i];
        running.add(v, warp_reduce(score, Sum{}) * a.log2_scale, 1);
      }
    }
    if (kSplit)
      running.write_partial(a.partial(blockIdx.x, kv_head, query));
    else
      running.write_output(a, tile, kv_head, query);
  }
}

// One block for each query. Its warps take the splits in turn.
template <int kSize>
__global__ void __launch_bounds__(kWarps* kWarp) merge_kernel(Attention a) {
  __shared__ float of_warp[kWarps][partial_floats(kSize)];
  const QueryTile tile = a.batch.narrow[blockIdx.x];
  const int kv_head = blockIdx.y;
  const int query = blockIdx.z;
  const int warps = blockDim.x / kWarp;
  begin_kernel();
  if (query >= tile.queries) return;

  Running<kSize> running;
#pragma unroll 4
  for (int split = tile.begin + warp_id(); split < tile.end; split += warps)
    running.add_partial(a.partial(split, kv_head, query));
  running.write_partial(of_warp[warp_id()]);
  __syncthreads();
  if (warp_id() != 0) return;
#pragma unroll 4
  for (int warp = 1; warp < warps; ++warp) running.add_partial(of_warp[warp]);
  running.write_output(a, tile, kv_head, query);
}

template <bool kSplit>
void attend(Queue& queue, const Attention& a, int tiles) {
  queue.note("attention/scalar");
  with_head_size(a.batch.shape.size, [&](auto size) {
    queue.launch(attention_kernel<size(), kSplit>,
                 {dim3(tiles, a.batch.shape.kv_heads), kWarps * kWarp}, a);
  });
}

}  // namespace

void attend_wide_scalar(Queue& queue, const Attention& a) {
  attend<false>(queue, a, a.batch.wide_count);
}

void attend_splits_scalar(Queue& queue, const Attention& a) {
  attend<true>(queue, a, a.batch.split_count);
}

void attend_selected_scalar(Queue&, const Attention&) {}
void attend_selected_splits_scalar(Queue&, const Attention&) {}

static void merge_splits(Queue& queue, const Attention& a) {
  const BatchView& batch = a.batch;
  const int warps = std::min(ceil_div(batch.split_count, 4 * batch.narrow_count), kWarps);
  const dim3 blocks(batch.narrow_count, batch.shape.kv_heads, batch.narrow_queries);
  with_head_size(batch.shape.size, [&](auto size) {
    queue.launch(merge_kernel<size()>, {blocks, warps * kWarp}, a);
  });
}

void attend(Queue& queue, const KernelSet& kernels, const Attention& a) {
  if (a.batch.wide_count > 0) kernels.attend_wide(queue, a);
  if (a.batch.narrow_count > 0) {
    kernels.attend_splits(queue, a);
    merge_splits(queue, a);
  }
}

}  // namespace tessera::gpu
