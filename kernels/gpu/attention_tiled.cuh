// Paged flash attention on mma.sync or WMMA; see fragments.cuh for `Unit`.
//
// Shapes    queries, out [tokens, heads, D] f16; D in {64, 128, 256}; any number of heads in a
// group. Layout    k, v [page, kv_head, 64, D], f16 or Q8_0, which becomes f16 in shared memory.
// Slots
//           past the length may hold NaN, and load as zeros.
// Work      One block for each query tile and KV head, over the key tiles that the plan lists.
//           Wide: the warps share 128 queries. Split: they share each round's keys for up to 16
//           queries. A round is a page, or half of one at D = 256, and its keys and values take
//           turns through a ring of buffers.
// Numerics  f32 scores, softmax and sums; probabilities are rounded to f16 once.
// Roofline  4D bytes and 4DQ FLOP for each key: bound by the matrix unit when wide, by memory when
//           split. 32k keys of 8 heads at D = 128 are 134 MB: at least 44 us at 3.03 TB/s.
#pragma once

#include <algorithm>

#include "kernels/gpu/attention.h"
#include "kernels/gpu/fragments.cuh"

namespace tessera::gpu {

template <class Unit, int kSize, bool kSplit, bool kQuantised>
class TiledAttention {
  static constexpr int kRowBytes = 2 * kSize;
  static constexpr int kKeys = kSize <= 128 ? kPageTokens : kPageTokens / 2;  // In one round.
  static constexpr int kPageRounds = kPageTokens / kKeys;
  static constexpr int kBuffers = kSplit ? Unit::kKeyBuffers : 2;
  static constexpr bool kFitsWide =
      (kWideQueries + kBuffers * kKeys) * kRowBytes <= Unit::kSharedBytes;

 public:
  static constexpr int kTileBlocks = kSplit || kFitsWide ? 1 : 2;

 private:
  static constexpr int kQueries = kSplit ? kNarrowQueries : kWideQueries / kTileBlocks;
  static constexpr int kRowTiles = kSplit || kSize > 128 ? 1 : Unit::kQueryTiles;  // For each warp.
  static constexpr int kKeyTiles = kSplit ? 1 : kKeys / kFragmentRows;
  static constexpr int kWidthTiles = kSize / kFragmentRows;
  static constexpr int kWarps = (kSplit ? kKeys : kQueries / kRowTiles) / kFragmentRows;
  using Tile = SharedTile<kRowBytes>;

 public:
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kSharedBytes = (kQueries + kBuffers * kKeys) * kRowBytes;
  static_assert(kSharedBytes <= Unit::kSharedBytes);

  GPU_INLINE explicit TiledAttention(const Attention& a)
      : a_(a),
        kv_head_(blockIdx.x % a.batch.shape.kv_heads),
        index_(blockIdx.x / a.batch.shape.kv_heads),
        tile_((kSplit ? a.batch.splits : a.batch.wide)[index_]) {
    if constexpr (kTileBlocks > 1) {
      tile_.first_query += blockIdx.y * kQueries;
      tile_.queries = min(tile_.queries - static_cast<int>(blockIdx.y) * kQueries, kQueries);
    }
  }

  GPU_INLINE void run() {
    start_next_kernel();
    if (tile_.queries <= 0) return await_inputs();
    if (kSplit) prefetch_first_page();
    await_inputs();

    copy_queries();
    const int first_round = tile_.begin * kPageRounds;
#pragma unroll
    for (int turn = 0; turn < kBuffers - 1; ++turn) copy_turn(first_round + turn / 2, turn % 2);
#pragma unroll
    for (int i = 0; i < kRowTiles * Unit::kLaneRows; ++i) best_[i] = kNoScore;

    const int first_masked = (a_.position(tile_, 0) + 1) / kKeys;
    for (int round = first_round; round < tile_.end * kPageRounds; ++round) {
      Sums<float> scores[kRowTiles][kKeyTiles] = {};
      score(await_turn(round, false), scores);
      const Tile values = await_turn(round, true);
      if (round >= first_masked) mask(round, scores);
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
  GPU_INLINE static Tile buffer(unsigned round, bool values) {
    return {dynamic_shared() + (kQueries + (2 * round + values) % kBuffers * kKeys) * kRowBytes};
  }
  GPU_INLINE static int first_query(int i) {
    return kSplit ? 0 : (warp_id() * kRowTiles + i) * kFragmentRows;
  }
  GPU_INLINE static int first_key(int j) { return (kSplit ? warp_id() : j) * kFragmentRows; }
  GPU_INLINE static int state(int i, int e) { return i * Unit::kLaneRows + Unit::row_slot(e); }

  GPU_INLINE CacheBlock block(int key_tile, bool values) const {
    const KvLayer cache = kQuantised ? a_.cache : KvLayer{a_.cache.keys, a_.cache.values};
    return {cache,
            values,
            {0, a_.batch.shape.kv_heads, kSize},
            a_.batch.pages[tile_.page_table + key_tile],
            kv_head_};
  }

  GPU_INLINE bool quantised(bool values) const {
    return kQuantised && (values ? a_.cache.value_type : a_.cache.key_type) == TensorType::Q8_0;
  }

  GPU_INLINE void prefetch_first_page() const {
    for (const bool values : {false, true}) {
      const CacheBlock first = block(tile_.begin, values);
      for (int byte = 128 * threadIdx.x; byte < first.bytes(); byte += 128 * kThreads)
        prefetch(first.data + byte);
    }
  }

  GPU_INLINE void copy_queries() const {
    const int chunk = threadIdx.x % Tile::kChunks;
    for (int query = threadIdx.x / Tile::kChunks; query < kQueries;
         query += kThreads / Tile::kChunks)
      copy_async(queries().at(query, chunk),
                 a_.head(a_.queries, tile_, kv_head_, min(query, tile_.queries - 1)) + 8 * chunk);
  }

  // Calls visit(key, chunk) for this thread's share of a buffer, in runs of kRun chunks.
  template <int kRun, class Visit>
  GPU_INLINE static void each_run(Visit visit) {
    constexpr int kRowRuns = Tile::kChunks / kRun;
    const unsigned thread = pinned<unsigned>(threadIdx.x);
#pragma unroll
    for (int first = 0; first < kKeys; first += kThreads / kRowRuns)
      visit(first + static_cast<int>(thread / kRowRuns),
            static_cast<int>(thread % kRowRuns * kRun));
  }

  // Sixteen codes and their scale go where their halves will be, so expand() needs no barrier.
  GPU_INLINE void copy_turn(int round, bool values) const {
    if (round < tile_.end * kPageRounds) {
      const CacheBlock from = block(static_cast<unsigned>(round) / kPageRounds, values);
      const int start = static_cast<unsigned>(round) % kPageRounds * kKeys * kSize;
      const int written = tile_.length - round * kKeys;
      const Tile to = buffer(round, values);
      if (quantised(values)) {
        each_run<2>([&](int key, int chunk) {
          const int index = start + key * kSize + 8 * chunk;
          copy_async(to.at(key, chunk), from.codes(index), key < written);
          copy_word_async(to.at(key, chunk + 1), from.scale(index & ~63), key < written);
        });
      } else {
        each_run<1>([&](int key, int chunk) {
          copy_async(to.at(key, chunk), from.halves(start) + (key * kSize + 8 * chunk),
                     key < written);
        });
      }
      if (a_.key_tiles_loaded != nullptr && !values && start == 0 && threadIdx.x + blockIdx.y == 0)
        atomicAdd(a_.key_tiles_loaded, 1ULL);
    }
    commit_copies();
  }

  GPU_INLINE static void expand(Tile tile) {
    each_run<2>([&](int key, int chunk) {
      const auto codes = load<Words<4>>(tile.at(key, chunk));
      const __half2 scale = __half2half2(load<__half>(tile.at(key, chunk + 1) + chunk / 4 % 2 * 2));
      Words<4> halves[2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const __half2 levels =
            biased_halves(codes.at[i / 2] ^ 0x80808080, i % 2 * 2, i % 2 * 2 + 1);
        halves[i / 4].at[i % 4] = bits_as<uint32_t>(__hmul2(minus(levels, 1024 + 128), scale));
      }
      store(tile.at(key, chunk), halves[0]);
      store(tile.at(key, chunk + 1), halves[1]);
    });
  }

  // Also refills the buffer of the turn before, which every warp has now left.
  GPU_INLINE Tile await_turn(int round, bool values) const {
    await_copies<kBuffers - 2>();
    if (quantised(values)) expand(buffer(round, values));
    __syncthreads();
    copy_turn(round + (values + kBuffers - 1) / 2, !values);
    return buffer(round, values);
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

  GPU_INLINE void mask(int round, Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e) {
        const int last = pinned(a_.position(tile_, first_query(i) + Unit::row(e)) - round * kKeys -
                                Unit::col(e));
#pragma unroll
        for (int j = 0; j < kKeyTiles; ++j)
          if (first_key(j) > last) scores[i][j].at[e] = -INFINITY;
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
  QueryTile tile_;
  Sums<float> out_[kRowTiles][kWidthTiles] = {};
  float best_[kRowTiles * Unit::kLaneRows];
  float total_[kRowTiles * Unit::kLaneRows] = {};
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads) tiled_attention_kernel(Attention a) {
  Block(a).run();
}

template <class Block>
void launch_attention(Queue& queue, const Attention& a, int tiles) {
  const dim3 blocks(tiles * a.batch.shape.kv_heads, Block::kTileBlocks);
  // Blocks that start early go wherever there is room. If two on each multiprocessor are enough,
  // leave none for a third.
  const bool spread = queue.overlap && static_cast<int>(blocks.x) <= 2 * queue.multiprocessors;
  const int shared_bytes =
      std::max(Block::kSharedBytes, spread ? queue.shared_bytes / 3 + 1024 : 0);
  queue.launch(tiled_attention_kernel<Block>, {blocks, Block::kThreads, shared_bytes}, a);
}

template <class Unit, bool kSplit>
void attend_tiled(Queue& queue, const Attention& a) {
  queue.note(kSplit ? "attention/mma-split" : "attention/mma");
  const int tiles = kSplit ? a.batch.split_count : a.batch.wide_count;
  with_head_size(a.batch.shape.size, [&](auto size) {
    if (is_quantised(a.cache))
      launch_attention<TiledAttention<Unit, size(), kSplit, true>>(queue, a, tiles);
    else
      launch_attention<TiledAttention<Unit, size(), kSplit, false>>(queue, a, tiles);
  });
}

}  // namespace tessera::gpu
