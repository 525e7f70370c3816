// Paged flash attention on mma.sync or WMMA; see fragments.cuh for `Unit`.
//
// Shapes    queries, out [tokens, heads, D] f16; D in {64, 128}; any number of heads in a group.
// Layout    k, v [page, kv_head, 64, D] f16. Slots past the length may hold NaN, and load as zeros.
// Work      One block for each query tile and KV head, over the key tiles that the plan lists.
//           Wide: the warps share 128 queries. Split: four warps share each tile's keys for up to
//           16 queries. Keys and values take turns through a ring of buffers.
// Numerics  f32 scores, softmax and sums; probabilities are rounded to f16 once.
// Roofline  4D bytes and 4DQ FLOP for each key: bound by the matrix unit when wide, by memory when
//           split. 32k keys of 8 heads at D = 128 are 134 MB: at least 44 us at 3.03 TB/s.
#pragma once

#include "kernels/gpu/attention.h"
#include "kernels/gpu/fragments.cuh"

namespace tessera::gpu {

template <class Unit, int kSize, bool kSplit>
class TiledAttention {
  static constexpr int kQueries = kSplit ? kNarrowQueries : kWideQueries;
  static constexpr int kRowTiles = kSplit ? 1 : Unit::kQueryTiles;  // For each warp.
  static constexpr int kKeyTiles = kSplit ? 1 : kPageTokens / kFragmentRows;
  static constexpr int kWidthTiles = kSize / kFragmentRows;
  static constexpr int kWarps =
      kSplit ? kPageTokens / kFragmentRows : kQueries / kFragmentRows / kRowTiles;
  static constexpr int kBuffers = kSplit ? Unit::kKeyBuffers : 2;
  static constexpr int kRowBytes = 2 * kSize;
  using Tile = SharedTile<kRowBytes>;

 public:
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kSharedBytes = (kQueries + kBuffers * kPageTokens) * kRowBytes;

  GPU_INLINE explicit TiledAttention(const Attention& a)
      : a_(a),
        kv_head_(blockIdx.x % a.batch.shape.kv_heads),
        index_(blockIdx.x / a.batch.shape.kv_heads),
        tile_((kSplit ? a.batch.splits : a.batch.wide)[index_]) {}

  GPU_INLINE void run() {
    start_next_kernel();
    if (tile_.begin == tile_.end) return await_inputs();
    if (kSplit) prefetch_first_tile();
    await_inputs();

    copy_queries();
    for (int turn = 0; turn < kBuffers - 1; ++turn) copy_turn(turn);
#pragma unroll
    for (int i = 0; i < kRowTiles * Unit::kLaneRows; ++i) best_[i] = kNoScore;

    const int first_masked = (a_.position(tile_, 0) + 1) / kPageTokens;
    for (int index = tile_.begin; index < tile_.end; ++index) {
      const int turn = 2 * (index - tile_.begin);
      Sums<float> scores[kRowTiles][kKeyTiles] = {};
      score(await_turn(turn), scores);
      const Tile values = await_turn(turn + 1);
      if (index >= first_masked) mask(index, scores);
      soften(scores);
      weigh(values, scores);
    }
#pragma unroll
    for (float& total : total_) total = Unit::reduce_row(total, Sum{});
    if constexpr (kSplit)
      write_partial();
    else
      write_output();
  }

 private:
  using Scores = Sums<float>[kRowTiles][kKeyTiles];

  GPU_INLINE static Tile queries() { return {dynamic_shared()}; }
  GPU_INLINE static Tile buffer(int turn) {
    return {dynamic_shared() + (kQueries + turn % kBuffers * kPageTokens) * kRowBytes};
  }
  GPU_INLINE static int first_query(int i) {
    return kSplit ? 0 : (warp_id() * kRowTiles + i) * kFragmentRows;
  }
  GPU_INLINE static int first_key(int j) { return (kSplit ? warp_id() : j) * kFragmentRows; }
  GPU_INLINE static int state(int i, int e) { return i * Unit::kLaneRows + Unit::row_slot(e); }

  // Even turns are keys and odd ones values.
  GPU_INLINE const uint16_t* source(int turn) const {
    return page_of(turn % 2 == 0 ? a_.cache.keys : a_.cache.values, a_.batch.shape,
                   a_.batch.pages[tile_.page_table + tile_.begin + turn / 2], kv_head_);
  }

  GPU_INLINE void prefetch_first_tile() const {
    for (int line = threadIdx.x; line < kPageTokens * kSize / 64; line += kThreads) {
      prefetch(source(0) + 64 * line);
      prefetch(source(1) + 64 * line);
    }
  }

  GPU_INLINE void copy_queries() const {
    const int chunk = threadIdx.x % Tile::kChunks;
    for (int query = threadIdx.x / Tile::kChunks; query < kQueries;
         query += kThreads / Tile::kChunks)
      copy_async(queries().at(query, chunk),
                 a_.head(a_.queries, tile_, kv_head_, min(query, tile_.queries - 1)) + 8 * chunk);
  }

  GPU_INLINE void copy_turn(int turn) const {
    const int index = tile_.begin + turn / 2;
    if (index < tile_.end) {
      const uint16_t* from = source(turn) + 8 * threadIdx.x;
      const int written = tile_.length - index * kPageTokens;
#pragma unroll
      for (int first = 0; first < kPageTokens; first += kThreads / Tile::kChunks) {
        const int slot = first + threadIdx.x / Tile::kChunks;
        copy_async(buffer(turn).at(slot, threadIdx.x % Tile::kChunks), from + first * kSize,
                   slot < written);
      }
      if (a_.key_tiles_loaded != nullptr && turn % 2 == 0 && threadIdx.x == 0)
        atomicAdd(a_.key_tiles_loaded, 1ULL);
    }
    commit_copies();
  }

  // Also refills the buffer of the turn before, which every warp has now left.
  GPU_INLINE Tile await_turn(int turn) const {
    await_copies<kBuffers - 2>();
    __syncthreads();
    copy_turn(turn + kBuffers - 1);
    return buffer(turn);
  }

  GPU_INLINE void score(Tile keys, Scores& scores) const {
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; chunk += 2) {
      typename Unit::Fragment q[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) q[i] = Unit::load_left(queries(), first_query(i), chunk);
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) {
        const auto k = Unit::load_right(keys, first_key(j), chunk);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) Unit::multiply(scores[i][j], q[i], k);
      }
    }
  }

  GPU_INLINE void mask(int index, Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e) {
        const int last = a_.position(tile_, first_query(i) + Unit::row(e)) - index * kPageTokens;
#pragma unroll
        for (int j = 0; j < kKeyTiles; ++j)
          if (first_key(j) + Unit::col(e) > last) scores[i][j].at[e] = -INFINITY;
      }
    }
  }

  // Turns scores into weights relative to each row's best so far, and rescales what came before.
  GPU_INLINE void soften(Scores& scores) {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int slot = 0; slot < Unit::kLaneRows; ++slot) {
        const auto each = [&](auto& tiles, auto visit) {
#pragma unroll
          for (Sums<float>& tile : tiles)
#pragma unroll
            for (int e = 0; e < kLaneSums; ++e)
              if (Unit::row_slot(e) == slot) visit(tile.at[e]);
        };
        const int row = i * Unit::kLaneRows + slot;
        float largest = -INFINITY;
        each(scores[i], [&](float& s) { largest = fmaxf(largest, s); });
        const float best = fmaxf(best_[row], Unit::reduce_row(largest, Max{}) * a_.log2_scale);
        const float kept = fast_exp2(best_[row] - best);
        best_[row] = best;
        total_[row] *= kept;
        each(out_[i], [&](float& o) { o *= kept; });
        each(scores[i],
             [&](float& s) { total_[row] += s = fast_exp2(fmaf(s, a_.log2_scale, -best)); });
      }
    }
  }

  GPU_INLINE void weigh(Tile values, const Scores& weights) {
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) {
      typename Unit::Fragment p[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) p[i] = Unit::left_from(weights[i][j]);
#pragma unroll
      for (int n = 0; n < kWidthTiles; ++n) {
        const auto v = Unit::load_right_transposed(values, first_key(j), 2 * n);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) Unit::multiply(out_[i][n], p[i], v);
      }
    }
  }

  // Through the queries' memory, so that each global store is 16 bytes.
  GPU_INLINE void write_output() const {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int e = 0; e < kLaneSums; e += 2) {
        const float share = 1 / total_[state(i, e)];
#pragma unroll
        for (int n = 0; n < kWidthTiles; ++n)
          store(queries().at(first_query(i) + Unit::row(e), 2 * n + Unit::col(e) / 8) +
                    Unit::col(e) % 8 * 2,
                pack_halves(out_[i][n].at[e] * share, out_[i][n].at[e + 1] * share));
      }
    }
    __syncthreads();
    const int chunk = threadIdx.x % Tile::kChunks;
    for (int query = threadIdx.x / Tile::kChunks; query < tile_.queries;
         query += kThreads / Tile::kChunks) {
      store(a_.head(a_.out, tile_, kv_head_, query) + 8 * chunk,
            load<uint4>(queries().at(query, chunk)));
      if (chunk == 0) a_.set_unit(tile_, kv_head_, query);
    }
  }

  // Merges the warps' results into one for the block.
  GPU_INLINE void write_partial() const {
    constexpr int kFloats = partial_floats(kSize);
    static_assert(sizeof(float) * kWarps * kQueries * kFloats <= kSharedBytes);
    const auto share = [](int warp, int query) {
      return reinterpret_cast<float*>(dynamic_shared()) + (warp * kQueries + query) * kFloats;
    };
    __syncthreads();
#pragma unroll
    for (int e = 0; e < kLaneSums; e += 2) {
      if (Unit::row(e) >= tile_.queries) continue;
      float* row = share(warp_id(), Unit::row(e));
#pragma unroll
      for (int n = 0; n < kWidthTiles; ++n)
        store(row + n * kFragmentRows + Unit::col(e),
              float2{out_[0][n].at[e], out_[0][n].at[e + 1]});
      if (Unit::col(e) == 0) store(row + kSize, float2{best_[state(0, e)], total_[state(0, e)]});
    }
    __syncthreads();
    for (int item = threadIdx.x; item < tile_.queries * kSize / 4; item += kThreads) {
      const int query = item / (kSize / 4);
      const int col = item % (kSize / 4) * 4;
      float best = kNoScore;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) best = fmaxf(best, share(warp, query)[kSize]);
      float4 sum{0, 0, 0, 0};
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const float* row = share(warp, query);
        const float kept = fast_exp2(row[kSize] - best);
        const auto part = load<float4>(row + col);
        sum = {sum.x + kept * part.x, sum.y + kept * part.y, sum.z + kept * part.z,
               sum.w + kept * part.w};
        total += kept * row[kSize + 1];
      }
      float* partial = a_.partial(index_, kv_head_, query);
      store(partial + col, sum);
      if (col == 0) store(partial + kSize, float2{best, total});
    }
  }

  const Attention& a_;
  const int kv_head_;
  const int index_;
  const QueryTile tile_;
  Sums<float> out_[kRowTiles][kWidthTiles] = {};
  float best_[kRowTiles * Unit::kLaneRows];
  float total_[kRowTiles * Unit::kLaneRows] = {};
};

template <class Unit, int kSize, bool kSplit>
__global__ void __launch_bounds__((TiledAttention<Unit, kSize, kSplit>::kThreads))
    tiled_attention_kernel(Attention a) {
  TiledAttention<Unit, kSize, kSplit>(a).run();
}

template <class Unit, bool kSplit>
void attend_tiled(Queue& queue, const Attention& a) {
  queue.note(kSplit ? "attention/mma-split" : "attention/mma");
  const int tiles = kSplit ? a.batch.split_count : a.batch.wide_count;
  with_head_size(a.batch.shape.size, [&](auto size) {
    using Block = TiledAttention<Unit, size(), kSplit>;
#ifdef TESSERA_HIP
    static_assert(Block::kSharedBytes <= 64 << 10);
#endif
    queue.launch(tiled_attention_kernel<Unit, size(), kSplit>,
                 {dim3(tiles * a.batch.shape.kv_heads), Block::kThreads, Block::kSharedBytes}, a);
  });
}

}  // namespace tessera::gpu
