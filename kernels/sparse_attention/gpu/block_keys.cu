// The block indexer's pooled keys and its queries.
//
// Work      A warp makes one head, and a lane two pairs of its columns. Pooling has a warp for each
//           span, which alone reads and writes its state and log, and one for each `ratio` tokens,
//           for the blocks that start after a span does.
// Numerics  A column adds its tokens in order, in f32, wherever the spans are cut.
// Roofline  Bound by memory: 0.6 KB a token for the keys, and 3 KB for four queries.
#include "kernels/sparse_attention/block_keys.h"
#include "kernels/sparse_attention/gpu/block_selection.h"
#include "kernels/sparse_attention/gpu/rope_pair.cuh"
#include "kernels/speculative/draft_log.h"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kPairs = kPooledKeySize / 2 / kWarp;

// A lane's share of a head.
struct Head {
  float2 pairs[kPairs] = {};
};

GPU_INLINE ColumnPair own_pair(const BlockIndexer& indexer, int i) {
  return column_pair(i * kWarp + lane_id(), indexer.rotated);
}

GPU_INLINE void add_head(const BlockIndexer& indexer, const float* values, Head& sum) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const ColumnPair pair = own_pair(indexer, i);
    sum.pairs[i].x += pair.first < indexer.size ? values[pair.first] : 0;
    sum.pairs[i].y += pair.second < indexer.size ? values[pair.second] : 0;
  }
}

// Applies RMSNorm and RoPE to a head, and stores it. The constructor reads only weights.
class HeadWriter {
 public:
  GPU_INLINE HeadWriter(const BlockIndexer& indexer, Norm norm, RopeIndex index, uint16_t* out)
      : indexer_(indexer), norm_(norm), out_(out) {
    if (norm.weight != nullptr) add_head(indexer, norm.weight, weights_);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (norm.weight == nullptr) weights_.pairs[i] = {1, 1};
      cos_sin_.pairs[i] = {1, 0};
      if (!own_pair(indexer, i).rotates) continue;
      const int pair = i * kWarp + lane_id();
      const float2 rotation =
          cos_sin_at(rope_position(indexer, index, pair), indexer.frequencies[pair]);
      cos_sin_.pairs[i] = {indexer.rope_gain * rotation.x, indexer.rope_gain * rotation.y};
    }
  }

  // The head is `share` of `sum`.
  GPU_INLINE void write(const Head& sum, float share) const {
    float squares = 0;
#pragma unroll
    for (const float2 pair : sum.pairs)
      squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
    const float mean = warp_reduce(squares, Sum{}) * share * share / indexer_.size;
    const float gain = norm_.weight != nullptr ? share * rsqrtf(mean + norm_.eps) : share;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 normed{sum.pairs[i].x * gain * weights_.pairs[i].x,
                          sum.pairs[i].y * gain * weights_.pairs[i].y};
      const uint32_t halves = pack_saturated(rotated(normed, cos_sin_.pairs[i]));
      out_[own_pair(indexer_, i).first] = halves & 0xffff;
      out_[own_pair(indexer_, i).second] = halves >> 16;
    }
  }

 private:
  const BlockIndexer& indexer_;
  Norm norm_;
  uint16_t* out_;
  Head weights_, cos_sin_;
};

// The open block after the span's first `tokens`.
GPU_INLINE OpenBlock& open_block(StateLayer state, const SpanPlace& span, int tokens) {
  return *static_cast<OpenBlock*>(state_after(state, span, tokens, sizeof(OpenBlock)));
}

// RoPE's positions at `begin`, which starts a block. Before the token `done`, they are in the
// state.
GPU_INLINE RopeIndex block_start(const RowPlace* places, StateLayer state, const SpanPlace& span,
                                 int done, int begin) {
  if (begin < span.position + done) return open_block(state, span, done).start;
  return places[span.row + begin - span.position].rope;
}

// The sum of the raw keys in [begin, end), which start a block. What comes before the span's
// token `done` is read from the state.
GPU_INLINE Head sum_keys(const BlockIndexer& indexer, Slice raw, StateLayer state,
                         const SpanPlace& span, int done, int begin, int end) {
  Head sum;
  if (begin < span.position + done) add_head(indexer, open_block(state, span, done).sum, sum);
#pragma unroll 4
  for (int position = max(begin, span.position + done); position < end; ++position)
    add_head(indexer, raw.row(span.row + position - span.position), sum);
  return sum;
}

// Writes the state, and a snapshot for each draft.
GPU_INLINE void keep_open_sums(const BlockIndexer& indexer, Slice raw, const RowPlace* places,
                               StateLayer state, const SpanPlace& span) {
  for (int done = 0, tokens = certain_tokens(span); done < span.tokens; done = tokens++) {
    const int end = span.position + tokens, begin = end & -indexer.ratio;
    const Head sum = sum_keys(indexer, raw, state, span, done, begin, end);
    OpenBlock& out = open_block(state, span, tokens);
    if (begin < end && lane_id() == 0) out.start = block_start(places, state, span, done, begin);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      out.sum[own_pair(indexer, i).first] = sum.pairs[i].x;
      out.sum[own_pair(indexer, i).second] = sum.pairs[i].y;
    }
  }
}

__global__ void __launch_bounds__(kWarps* kWarp)
    pool_kernel(BlockIndexer indexer, Slice raw, BatchView batch, StateLayer state,
                KvLayer pooled) {
  start_next_kernel();
  const int ratio = indexer.ratio;
  const int index = blockIdx.x * kWarps + warp_id();
  // Every whole block of a span has just one token whose row in the step is a multiple of ratio.
  const int row = (index - batch.span_count) * ratio;
  if (row >= raw.rows) return await_inputs();
  const RowPlace token = batch.rows[max(row, 0)];
  const SpanPlace span = batch.spans[row < 0 ? index : token.span];
  const int begin = (row < 0 ? span.position : token.position) & -ratio;
  const int end = span.position + span.tokens;
  if ((row < 0 || begin > span.position) && begin + ratio <= end) {
    const CompressedRows keys(pooled, ratio, kPooledKeySize, batch.pages + span.page_table);
    if (begin < span.position) await_inputs();  // For the state.
    const HeadWriter writer(indexer, indexer.key_norm,
                            block_start(batch.rows, state, span, 0, begin), keys[begin / ratio]);
    await_inputs();
    writer.write(sum_keys(indexer, raw, state, span, 0, begin, begin + ratio), 1.0F / ratio);
  }
  await_inputs();
  if (row < 0) keep_open_sums(indexer, raw, batch.rows, state, span);
}

__global__ void __launch_bounds__(kWarps* kWarp)
    block_queries_kernel(BlockIndexer indexer, Slice raw, const RowPlace* places, HalfRows out) {
  start_next_kernel();
  const int head = blockIdx.y * kWarps + warp_id();
  if (head >= indexer.heads) return await_inputs();
  const HeadWriter writer(indexer, indexer.query_norm, places[blockIdx.x].rope,
                          out.row(blockIdx.x) + head * kPooledKeySize);
  await_inputs();
  Head query;
  add_head(indexer, raw.row(blockIdx.x) + head * indexer.size, query);
  writer.write(query, 1);
}

}  // namespace

void pool_keys(Stream& stream, const BlockIndexer& indexer, Slice raw_keys, const BatchView& batch,
               StateLayer state, KvLayer pooled) {
  const int warps = batch.span_count + ceil_div(raw_keys.rows, indexer.ratio);
  stream.launch(pool_kernel, {dim3(ceil_div(warps, kWarps)), kWarps * kWarp}, indexer, raw_keys,
                batch, state, pooled);
}

void rope_queries(Stream& stream, const BlockIndexer& indexer, Slice raw_queries,
                  const BatchView& batch, const HalfRows& out) {
  const dim3 blocks(raw_queries.rows, ceil_div(indexer.heads, kWarps));
  stream.launch(block_queries_kernel, {blocks, kWarps * kWarp}, indexer, raw_queries, batch.rows,
                out);
}

}  // namespace tessera::gpu
