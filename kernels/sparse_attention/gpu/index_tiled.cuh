// The indexer's scores on matrix units: sum over heads of weight * relu(query . key).
//
// Shapes    queries [token, heads <= 64, 128] f16; keys [page, slot, 128] f16
// Work      A block holds up to 256 keys in registers, as the MMAs' rows, and a run of one span's
//           tokens streams past them. A token's heads are the columns, so their sum stays within
//           the lanes of a row. Tiles of 64 keys and then tokens come through one ring. In decode
//           a block takes one token and 64 keys, to spread them over the card.
// Roofline  16,384 FLOP for each token and key. 16 KB of queries for each 256 keys come from L2:
//           2.3 TB/s at 600 TFLOP/s. One token is bound by its keys' 256 bytes each.
#pragma once

#include <algorithm>

#include "kernels/arch/gpu/fragments.cuh"
#include "kernels/sparse_attention/gpu/compressor.h"
#include "kernels/sparse_attention/pooling.h"

namespace tessera::gpu::indexer {

inline constexpr int kStageRows = kMaxIndexHeads;  // Keys, or one token's heads.
inline constexpr int kThreads = kStageRows / kFragmentRows * kWarp;
inline constexpr int kRowBytes = 2 * kIndexHeadSize;
inline constexpr int kRowChunks = kRowBytes / kChunkBytes;
inline constexpr int kSteps = kRowChunks / 2;  // MMAs along a head.
inline constexpr int kStages = 3;
inline constexpr int kStageBytes = kStageRows * kRowBytes;
inline constexpr int kSharedBytes = kStages * (kStageBytes + sizeof(float) * kStageRows);

// Adds 16 heads to a lane's share of its keys' scores.
template <class MmaTraits>
GPU_INLINE void add_heads(const float* dots, const float* weights,
                          float (&totals)[MmaTraits::kLaneRows], float zero = 0) {
#pragma unroll
  for (int e = 0; e < kLaneSums; ++e)
    totals[MmaTraits::row_slot(e)] =
        fmaf(weights[e], fmaxf(dots[e], zero), totals[MmaTraits::row_slot(e)]);
}

template <class MmaTraits>
GPU_INLINE void load_weights(const float* of_heads, float* weights) {
#pragma unroll
  for (int e = 0; e < kLaneSums; e += 2) {
    const float2 pair = load<float2>(of_heads + MmaTraits::col(e));
    weights[e] = pair.x;
    weights[e + 1] = pair.y;
  }
}

// A Scorer multiplies one token with the keys that a warp holds. Hopper has another.
template <class U, int kKeyTiles>
struct FragmentScorer {
  using MmaTraits = U;
  using Tile = SharedTile<kRowBytes>;
  static constexpr int kTiles = kKeyTiles;

  GPU_INLINE static uint8_t* shared() { return dynamic_shared(); }
  GPU_INLINE static void publish() {}

  GPU_INLINE static void score(const typename MmaTraits::Fragment (&keys)[kTiles][kSteps],
                               Tile queries, const float* of_heads, int heads,
                               float (&totals)[kTiles][MmaTraits::kLaneRows]) {
#pragma unroll 1
    for (int head = 0; head < heads; head += kFragmentRows) {
      Sums<float> dots[kTiles] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto right = MmaTraits::load_right(queries, head, 2 * step);
#pragma unroll
        for (int t = 0; t < kTiles; ++t) MmaTraits::multiply(dots[t], keys[t][step], right);
      }
      float weights[kLaneSums];
      load_weights<MmaTraits>(of_heads + head, weights);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) add_heads<MmaTraits>(dots[t].at, weights, totals[t]);
    }
  }
};

// Consecutive tokens of one span.
struct Run {
  int first, tokens;
  int keys;  // That the last of them sees, or none if there is nothing to do.
  CompressedRows rows;

  // The last key stands in for those past it, whose pages may not exist.
  GPU_INLINE const uint16_t* key(int index) const { return rows[min(index, keys - 1)]; }
};

// Runs start every `length` rows. After those come the runs that start only because a span does.
GPU_INLINE Run find_run(const Scoring& s, int length, int index) {
  const int regular = ceil_div(s.out.rows(), length);
  const int first =
      index < regular ? index * length : s.batch.spans[index - regular].row - s.out.first_row;
  const bool exists = index < regular || (first > 0 && first < s.out.rows() && first % length != 0);
  const int row = min(s.out.first_row + first, s.out.end_row - 1);  // An empty span has no row.
  const RowPlace place = s.batch.rows[row];
  const SpanPlace span = s.batch.spans[place.span];
  const int tokens = min(length - first % length, min(s.out.end_row, span.row + span.tokens) - row);
  const int keys = s.out.keys_at(place.position + tokens - 1);
  return {row,
          tokens,
          exists && keys > s.out.top ? keys : 0,
          {s.cache, s.out.ratio, kIndexHeadSize, s.batch.pages + span.page_table}};
}

// The ring. Stage i is tile i of the keys or, after those, a token.
template <class Scorer>
class Feed {
 public:
  using Tile = typename Scorer::Tile;

  GPU_INLINE Feed(const Scoring& s, const Run& run, int first_key)
      : s_(s), run_(run), first_key_(first_key) {
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
  }

  GPU_INLINE void advance_to_keys(int stage) const {
    await_stage();
    fetch(stage + kStages - 1);
  }

  GPU_INLINE void advance_to_token(int stage) const {
    await_stage();
    fetch_token(stage + kStages - 1);
    commit_copies();
  }

  GPU_INLINE static Tile tile(unsigned stage) {
    return {Scorer::shared() + stage % kStages * kStageBytes};
  }
  GPU_INLINE static float* weights(unsigned stage) {
    return reinterpret_cast<float*>(Scorer::shared() + kStages * kStageBytes) +
           stage % kStages * kStageRows;
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / kRowChunks;
  static constexpr int kCopies = kStageRows / kRowsAtOnce;

  GPU_INLINE static int own_row(int copy) { return copy * kRowsAtOnce + threadIdx.x / kRowChunks; }
  GPU_INLINE static int own_chunk() { return threadIdx.x % kRowChunks; }

  GPU_INLINE static uint8_t* own_target(int stage, int copy) {
    const Tile to = tile(stage);  // Its swizzle repeats after kRowsAtOnce rows.
    return to.at(own_row(0), own_chunk()) + copy * (to.at(kRowsAtOnce, 0) - to.data);
  }

  GPU_INLINE static void await_stage() {
    await_copies<kStages - 2>();
    Scorer::publish();
    __syncthreads();
  }

  GPU_INLINE void fetch(int stage) const {
    stage < Scorer::kTiles ? fetch_keys(stage) : fetch_token(stage);
    commit_copies();
  }

  GPU_INLINE void fetch_keys(int stage) const {
    const uint16_t* keys[kCopies];  // All pages are read before the first is waited for.
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      keys[i] = run_.key(first_key_ + stage * kStageRows + own_row(i));
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      copy_async(own_target(stage, i), keys[i] + own_chunk() * kChunkBytes / 2);
  }

  GPU_INLINE void fetch_token(int stage) const {
    if (stage - Scorer::kTiles >= run_.tokens) return;
    const size_t token = run_.first + stage - Scorer::kTiles;
    const int heads = s_.weights.cols;
    const uint16_t* from = s_.queries.row(token) + threadIdx.x * (kChunkBytes / 2);
    if (heads == kStageRows) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        copy_async(own_target(stage, i), from + i * kRowsAtOnce * kIndexHeadSize);
    } else {  // Heads past the last are zeros.
#pragma unroll 1
      for (int i = 0; i < kCopies; ++i) {
        const bool real = own_row(i) < heads;
        copy_async(own_target(stage, i),
                   real ? from + i * kRowsAtOnce * kIndexHeadSize : s_.queries.values, real);
      }
    }
    const int head = threadIdx.x;
    if (head < kStageRows)
      copy_word_async(weights(stage) + head,
                      s_.weights.data + token * s_.weights.stride + min(head, heads - 1),
                      head < heads);
  }

  const Scoring& s_;
  const Run& run_;
  int first_key_;
};

template <class Scorer>
GPU_INLINE void score_keys(const Scoring& s, const Run& run, int first_key) {
  using MmaTraits = typename Scorer::MmaTraits;
  constexpr int kTiles = Scorer::kTiles;
  const Feed<Scorer> feed(s, run, first_key);
  const int own_key = warp_id() * kFragmentRows;
  typename MmaTraits::Fragment keys[kTiles][kSteps];
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    feed.advance_to_keys(t);
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      keys[t][step] = MmaTraits::load_left(feed.tile(t), own_key, 2 * step);
  }

  float* out = s.out.of(run.first) + first_key + own_key;
  for (int stage = kTiles; stage < kTiles + run.tokens; ++stage, out += s.out.stride) {
    feed.advance_to_token(stage);
    float totals[kTiles][MmaTraits::kLaneRows] = {};
    Scorer::score(keys, feed.tile(stage), feed.weights(stage), s.weights.cols, totals);
#pragma unroll
    for (auto& of_tile : totals)
#pragma unroll
      for (float& total : of_tile) total = MmaTraits::reduce_row(total, Sum{});
    if (MmaTraits::col(0) != 0) continue;
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
#pragma unroll
      for (int slot = 0; slot < MmaTraits::kLaneRows; ++slot)
        out[t * kStageRows + MmaTraits::row(2 * slot)] = totals[t][slot];
  }
  __syncthreads();
}

template <class Scorer>
__global__ void __launch_bounds__(kThreads) index_kernel(Scoring s, int run_length) {
  constexpr int kKeys = Scorer::kTiles * kStageRows;
  static_assert(kScorePadding % kKeys == 0 && kSharedBytes <= Scorer::MmaTraits::kSharedBytes);
  start_next_kernel();
  const Run run = find_run(s, run_length, blockIdx.y);
  int first_key = blockIdx.x * kKeys;
  if (first_key < run.keys)
    prefetch(run.key(first_key + threadIdx.x / 2) + threadIdx.x % 2 * kIndexHeadSize / 2);
  await_inputs();
  for (; first_key < run.keys; first_key += gridDim.x * kKeys)
    score_keys<Scorer>(s, run, first_key);
}

// For prefill. Runs are as long as still gives every multiprocessor a few.
template <class Scorer>
void score_chunks(Stream& stream, const Scoring& s, const char* name) {
  constexpr int kShortestRun = 4;
  constexpr int kLongestRun = 32;
  const int key_blocks = s.out.stride / (Scorer::kTiles * kStageRows);
  const int length = std::clamp(s.out.rows() * key_blocks / (6 * stream.multiprocessors),
                                kShortestRun, kLongestRun);
  const dim3 blocks(key_blocks, ceil_div(s.out.rows(), length) + s.batch.span_count);
  stream.note(name);
  stream.launch(index_kernel<Scorer>, {blocks, kThreads, kSharedBytes}, s, length);
}

// For decode, whose context lengths a captured graph cannot know.
template <class MmaTraits>
void score_tokens(Stream& stream, const Scoring& s) {
  constexpr int kMinBlocks = 32;  // For one deep sequence among many shallow ones.
  const int wanted = std::max(4 * stream.multiprocessors / s.out.rows(), kMinBlocks);
  const dim3 blocks(std::min(s.out.stride / kStageRows, wanted), s.out.rows());
  stream.note("index/mma-split");
  stream.launch(index_kernel<FragmentScorer<MmaTraits, 1>>, {blocks, kThreads, kSharedBytes}, s, 1);
}

template <class MmaTraits>
void score_tiled(Stream& stream, const Scoring& s) {
  constexpr int kTiles =
      512 / (kSteps * sizeof(typename MmaTraits::Fragment));  // In 128 registers.
  if (stream.decodes()) return score_tokens<MmaTraits>(stream, s);
  score_chunks<FragmentScorer<MmaTraits, kTiles>>(stream, s, "index/mma");
}

}  // namespace tessera::gpu::indexer
