// Flash attention on mma.sync or WMMA. fragments.cuh has `MmaTraits`, attention_shape.cuh `Shape`
// and attention_keys.cuh `Keys`.
//
// Shapes    queries, out [tokens, heads, D] f16; D in {64, 128, 256, 512}; groups of any size.
//           Latent keys and their queries have 576 columns, of which the first 512 are the values.
// Work      One block for each query tile and KV head. Prefill: its warps share up to 128 queries.
//           Split-KV: they share each round's keys for up to 16 queries. Keys and values alternate
//           in a ring of buffers. With Attention::rotation a split applies RoPE to its own queries,
//           and the last one caches the token.
//           At D = 512 no warp can hold a result, so a *team* of warps cuts the head into slices.
//           Each keeps its slice of the queries and of the result in registers, and they add up
//           their scores through shared memory, at a barrier that the ring needs anyway.
//           A split does so at D = 256 too, where its two warps would be too slow.
// Numerics  f32 scores, softmax and sums; probabilities are rounded to f16 once.
// Roofline  4D bytes and 4DQ FLOP for each key: compute-bound in prefill, memory-bound in split-KV.
//           32k keys of 8 heads at D = 128 are 134 MB: at least 44 us at 3.03 TB/s.
#pragma once

#include <algorithm>

#include "kernels/attention/gpu/attention_ring.cuh"
#include "kernels/attention/gpu/attention_shape.cuh"
#include "kernels/attention/gpu/rope.cuh"
#include "kernels/device/gpu/kernel_set.h"

namespace tessera::gpu {

template <class MmaTraits, class Shape, class Keys>
class TiledAttention {
  using Tile = typename Shape::Tile;
  static constexpr int kSize = Shape::kSize, kSlices = Shape::kSlices, kTeams = Shape::kTeams;
  static constexpr int kQueries = Shape::kQueries, kKeys = Shape::kKeys;
  static constexpr int kRowTiles = Shape::kRowTiles, kKeyTiles = Shape::kKeyTiles,
                       kWidthTiles = Shape::kWidthTiles;
  static constexpr int kChunks = 2 * kSize / kChunkBytes;  // Of a row of values.
  static constexpr int kColumnTiles = MmaTraits::kColumnTiles;
  static constexpr bool kSplit = Shape::kSplit;

 public:
  static constexpr int kThreads = Shape::kThreads, kBlocks = Shape::kBlocks;
  static constexpr int kTileBlocks = Keys::kTileBlocks;
  // AMD's cards lack the registers for that loop, and get a block for every possible split.
  static constexpr bool kTakesSplitsInTurn = kSplit && Keys::kPlanned && MmaTraits::kCopiesAsync;
  static constexpr int kSharedBytes = Shape::kSharedBytes + Keys::kSharedBytes;
  // With latent keys, a split may have a multiprocessor to itself.
  static_assert(kSharedBytes <=
                (Shape::kLatent ? MmaTraits::kSharedBytes : MmaTraits::kAttentionBytes));

  GPU_INLINE TiledAttention(const Attention& a, int index)
      : a_(a),
        kv_head_(blockIdx.x % a.batch.shape.kv_heads),
        index_(index),
        tile_(Keys::tile_of(a, index_)) {}

  GPU_INLINE bool is_past_end() const { return tile_.queries == 0; }

  GPU_INLINE void run() {
    if (tile_.queries <= 0) return await_inputs();
    if constexpr (kSplit && Keys::kPlanned) {
      const Keys keys(a_, tile_, index_, kv_head_);
      if (!Shape::kLatent && a_.rotation.qkv.data != nullptr) {
        start_from_projections(keys);
      } else {
        keys.prefetch_first();
        await_inputs();
        start(keys);
      }
      attend(keys);
    } else {
      await_inputs();
      const Keys keys(a_, tile_, index_, kv_head_);
      if (kSplit && keys.begin() >= keys.end()) return;
      start(keys);
      attend(keys);
    }
  }

 private:
  using Scores = Sums<float>[kRowTiles][kKeyTiles];
  using Fragment = typename MmaTraits::Fragment;

  GPU_INLINE void attend(const Keys& keys) {
    ring_.await_earlier_copies();
    if constexpr (kSlices > 1 && !Shape::kQueriesInRing) hold_queries();
#pragma unroll
    for (float& best : best_) best = kNoScore;
    for (int round = keys.begin(); round < keys.end(); ++round) {
      Sums<float> scores[kRowTiles][kKeyTiles] = {};
      score(ring_.await(keys, round, false), scores);
      if constexpr (kSlices > 1) offer(scores);
      const Tile values = ring_.await(keys, round, true);
      if constexpr (kSlices > 1) add_slices(scores);
      if (keys.masks(round)) mask(keys, round, scores);
      online_softmax(scores);
      accumulate_pv(values, scores);
    }
#pragma unroll
    for (float& total : total_) total = MmaTraits::reduce_row(total, Sum{});
    if constexpr (kSplit)
      write_partial();
    else
      write_output();
  }

  GPU_INLINE static Tile queries() {
    return {dynamic_shared() + (Shape::kQueriesInRing ? Shape::kRingOffset : 0)};
  }
  GPU_INLINE static int own_team() { return warp_id() / kSlices; }
  GPU_INLINE static int first_column() { return warp_id() % kSlices * (kSize / kSlices); }
  GPU_INLINE static Tile own_slice(Tile tile) { return {tile.data + 2 * first_column()}; }
  GPU_INLINE static int first_query(int i) {
    return kSplit ? 0 : (own_team() * kRowTiles + i) * kFragmentRows;
  }
  GPU_INLINE static int first_key(int j) { return (kSplit ? own_team() : j) * kFragmentRows; }
  GPU_INLINE static int state(int i, int e) {
    return i * MmaTraits::kLaneRows + MmaTraits::row_slot(e);
  }

  // Sum e of the result's tile n, in the usual order of columns.
  GPU_INLINE float result(int i, int n, int e) const {
    const int index = MmaTraits::column_sum(n % kColumnTiles, e);
    return out_[i][n - n % kColumnTiles + index / kLaneSums].at[index % kLaneSums];
  }

  GPU_INLINE void start(const Keys& keys) {
    const int chunk = threadIdx.x % kChunks;
    for (int query = threadIdx.x / kChunks; query < kQueries; query += kThreads / kChunks) {
      const uint16_t* head = a_.head(a_.queries, tile_, kv_head_, min(query, tile_.queries - 1));
      copy_async(queries().at(query, chunk), head + 8 * chunk);
      if (Shape::kLatent && kChunks + chunk < Tile::kChunks)
        copy_async(queries().at(query, kChunks + chunk), head + 8 * (kChunks + chunk));
    }
    commit_copies();
    if constexpr (Shape::kQueriesInRing) {
      await_copies<0>();
      hold_queries();
      __syncthreads();
    }
    ring_.fill(keys);
  }

  // Earlier steps wrote all pages but the last, so they are copied while the kernel before runs.
  GPU_INLINE void start_from_projections(const Keys& keys) {
    constexpr int kWarps = kThreads / kWarp;
    const HeadRotor<kSize, true> rotor(a_.rotation, a_.batch, tile_.span_row);
    const HeadShape& shape = a_.batch.shape;
    const int kv_parts = (rotor.end(a_.cache) - shape.heads) / shape.kv_heads;
    const bool is_last = tile_.end * kPageTokens >= tile_.length;
    const int count = tile_.queries + (is_last ? kv_parts : 0);
    const int first_head = a_.head_index(tile_, kv_head_, 0);
    const auto head_of = [&](int index) {
      const int part = min(index, count - 1) - tile_.queries;
      return part < 0 ? first_head + tile_.queries + part
                      : shape.heads + part * shape.kv_heads + kv_head_;
    };
    // The widest heads' RoPE leaves no registers for stages to wait in.
    const bool early = kv_parts > 0 && !is_last && (Shape::kHeldStages == 0 || kSize <= 128);
    early ? ring_.fill(keys) : keys.prefetch_first();
    await_inputs();
    auto next = rotor.read(head_of(warp_id()));
#pragma unroll 1
    for (int index = warp_id(); index < count; index += kWarps) {
      const auto head = next;
      next = rotor.read(head_of(index + kWarps));
      rotor.finish(head_of(index), head, keys.cache(),
                   [&](int col) { return queries().at(index, col / 8) + col % 8 * 2; });
    }
    if (early) return;
    __syncthreads();
    ring_.fill(keys);
  }

  GPU_INLINE void hold_queries() {
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kWidthTiles; ++n)
      held_[n] = MmaTraits::load_left(own_slice(queries()), first_query(0), 2 * n);
#pragma unroll
    for (int n = 0; n < Shape::kRopeTiles; ++n)
      held_[kWidthTiles + n] = MmaTraits::load_left(queries(), first_query(0), rope_chunk(n));
  }

  // The first slices each take some of a latent key's RoPE columns.
  GPU_INLINE static int rope_tile(int n) { return warp_id() % kSlices * Shape::kRopeTiles + n; }
  GPU_INLINE static int rope_chunk(int n) {
    return kChunks + 2 * (rope_tile(n) % (kRopeColumns / kFragmentRows));
  }

  GPU_INLINE void score(Tile keys, Scores& scores) const {
#pragma unroll
    for (int n = 0; n < kWidthTiles; ++n) {
      Fragment q[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        if constexpr (kSlices > 1)
          q[i] = held_[n];
        else
          q[i] = MmaTraits::load_left(queries(), first_query(i), 2 * n);
      }
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) {
        const auto k = MmaTraits::load_right(own_slice(keys), first_key(j), 2 * n);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) MmaTraits::multiply(scores[i][j], q[i], k);
      }
    }
#pragma unroll
    for (int n = 0; n < Shape::kRopeTiles; ++n) {
      if (rope_tile(n) >= kRopeColumns / kFragmentRows) break;
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j)
        MmaTraits::multiply(scores[0][j], held_[kWidthTiles + n],
                            MmaTraits::load_right(keys, first_key(j), rope_chunk(n)));
    }
  }

  // Four of a lane's sums over one slice, for each `part` up to 2 * kKeyTiles.
  GPU_INLINE static float4* slice_scores(int warp, int part) {
    return reinterpret_cast<float4*>(dynamic_shared()) + (warp * 2 * kKeyTiles + part) * kWarp +
           lane_id();
  }

  GPU_INLINE static void offer(const Scores& scores) {
#pragma unroll
    for (int part = 0; part < 2 * kKeyTiles; ++part) {
      const float* s = scores[0][part / 2].at + part % 2 * 4;
      *slice_scores(warp_id(), part) = {s[0], s[1], s[2], s[3]};
    }
  }

  // Sums the slices' scores in a fixed order, so that every warp of a team gets the same bits.
  GPU_INLINE static void add_slices(Scores& scores) {
#pragma unroll
    for (int part = 0; part < 2 * kKeyTiles; ++part) {
      float* s = scores[0][part / 2].at + part % 2 * 4;
      s[0] = s[1] = s[2] = s[3] = 0;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const float4 sums = *slice_scores(own_team() * kSlices + slice, part);
        s[0] += sums.x, s[1] += sums.y, s[2] += sums.z, s[3] += sums.w;
      }
    }
  }

  GPU_INLINE static void mask(const Keys& keys, int round, Scores& scores) {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int e = 0; e < kLaneSums; ++e) {
        const VisibleKeys visible = keys.visible(first_query(i) + MmaTraits::row(e));
        const unsigned behind = pinned(visible.last - round * kKeys - MmaTraits::col(e));
#pragma unroll
        for (int j = 0; j < kKeyTiles; ++j)
          if (behind - first_key(j) >= visible.reach) scores[i][j].at[e] = -INFINITY;
      }
    }
  }

  // Turns scores into weights relative to each row's running maximum, whose own weight is then
  // exact in f16.
  GPU_INLINE void online_softmax(Scores& scores) {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int slot = 0; slot < MmaTraits::kLaneRows; ++slot) {
        const auto each = [&](auto& tiles, auto visit) {
#pragma unroll
          for (Sums<float>& tile : tiles)
#pragma unroll
            for (int e = 0; e < kLaneSums; ++e)
              if (MmaTraits::row_slot(e) == slot) visit(tile.at[e]);
        };
        const int row = i * MmaTraits::kLaneRows + slot;
        float largest = -INFINITY;
        each(scores[i], [&](float& s) { largest = fmaxf(largest, s); });
        largest = MmaTraits::reduce_row(largest, Max{}) * a_.log2_scale;
        if (largest > best_[row]) {
          const float kept = fast_exp2(best_[row] - largest);
          best_[row] = largest;
          total_[row] *= kept;
          each(out_[i], [&](float& o) { o *= kept; });
        }
        const float best = best_[row];
        each(scores[i],
             [&](float& s) { total_[row] += s = fast_exp2(fmaf(s, a_.log2_scale, -best)); });
      }
    }
  }

  GPU_INLINE void accumulate_pv(Tile values, const Scores& weights) {
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) {
      Fragment p[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) p[i] = MmaTraits::left_from(weights[i][j]);
#pragma unroll
      for (int first = 0; first < kWidthTiles; first += kColumnTiles) {
        const auto columns = MmaTraits::load_columns(own_slice(values), first_key(j), 2 * first);
#pragma unroll
        for (int n = 0; n < kColumnTiles; ++n) {
          const Fragment v = MmaTraits::right_from(columns, n);
#pragma unroll
          for (int i = 0; i < kRowTiles; ++i) MmaTraits::multiply(out_[i][first + n], p[i], v);
        }
      }
    }
  }

  // Stages the output in the queries' memory, so that each global store is 16 bytes.
  GPU_INLINE void write_output() const {
    const QueryTile tile = Keys::tile_of(a_, index_);  // Again, which frees registers until now.
    if constexpr (Shape::kQueriesInRing) __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int e = 0; e < kLaneSums; e += 2) {
        const int row = first_query(i) + MmaTraits::row(e);
        const int query = min(row, tile.queries - 1);
        const float share =
            softmax_normaliser(a_, tile, kv_head_, query, best_[state(i, e)], total_[state(i, e)]);
        const float2* cos_sin =
            warp_id() % kSlices == kSlices - 1 ? cos_sin_of(a_, tile, query) : nullptr;
#pragma unroll
        for (int n = 0; n < kWidthTiles; ++n) {
          const int rotated = n * kFragmentRows + kRopeColumns - kSize / kSlices;
          store(own_slice(queries()).at(row, 2 * n + MmaTraits::col(e) / 8) +
                    MmaTraits::col(e) % 8 * 2,
                finish_pair(result(i, n, e), result(i, n, e + 1), share,
                            rotated >= 0 ? cos_sin : nullptr, rotated + MmaTraits::col(e)));
        }
      }
    }
    __syncthreads();
    const int chunk = threadIdx.x % kChunks;
    for (int query = threadIdx.x / kChunks; query < tile.queries; query += kThreads / kChunks) {
      store(a_.head(a_.out, tile, kv_head_, query, kSize) + 8 * chunk,
            load<uint4>(queries().at(query, chunk)));
      if (chunk == 0) a_.set_row_scale(tile, kv_head_, query);
    }
  }

  // Merges the teams' results into one for the block.
  GPU_INLINE void write_partial() const {
    constexpr int kFloats = partial_floats(kSize);
    static_assert(sizeof(float) * kTeams * kQueries * kFloats <= Shape::kSharedBytes);
    const auto share = [](int team, int query) {
      return reinterpret_cast<float*>(dynamic_shared()) + (team * kQueries + query) * kFloats;
    };
    __syncthreads();
#pragma unroll
    for (int e = 0; e < kLaneSums; e += 2) {
      if (MmaTraits::row(e) >= tile_.queries) continue;
      float* row = share(own_team(), MmaTraits::row(e));
#pragma unroll
      for (int n = 0; n < kWidthTiles; ++n)
        store(row + first_column() + n * kFragmentRows + MmaTraits::col(e),
              float2{result(0, n, e), result(0, n, e + 1)});
      if (first_column() + MmaTraits::col(e) == 0)
        store(row + kSize, float2{best_[state(0, e)], total_[state(0, e)]});
    }
    __syncthreads();
    for (int item = threadIdx.x; item < tile_.queries * kSize / 4; item += kThreads) {
      const int query = item / (kSize / 4);
      const int col = item % (kSize / 4) * 4;
      float best = kNoScore;
#pragma unroll
      for (int team = 0; team < kTeams; ++team) best = fmaxf(best, share(team, query)[kSize]);
      float4 sum{0, 0, 0, 0};
      float total = 0;
#pragma unroll
      for (int team = 0; team < kTeams; ++team) {
        const float* row = share(team, query);
        const float kept = fast_exp2(row[kSize] - best);
        const auto part = load<float4>(row + col);
        sum = {sum.x + kept * part.x, sum.y + kept * part.y, sum.z + kept * part.z,
               sum.w + kept * part.w};
        total += kept * row[kSize + 1];
      }
      float* partial = a_.partial(tile_, index_, kv_head_, query);
      store(partial + col, sum);
      if (col == 0) store(partial + kSize, float2{best, total});
    }
  }

  const Attention& a_;
  const int kv_head_;
  const int index_;
  const QueryTile tile_;
  Fragment held_[kSlices > 1 ? kWidthTiles + Shape::kRopeTiles : 1];
  Sums<float> out_[kRowTiles][kWidthTiles] = {};
  float best_[kRowTiles * MmaTraits::kLaneRows];
  float total_[kRowTiles * MmaTraits::kLaneRows] = {};
  KeyRing<Shape, Keys> ring_;
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kBlocks)
    tiled_attention_kernel(Attention a) {
  start_next_kernel();
  for (int index = blockIdx.x / a.batch.shape.kv_heads;; index += a.batch.split_blocks) {
    Block block(a, index);
    block.run();
    if (!Block::kTakesSplitsInTurn || block.is_past_end() || a.batch.has_block_for_each_split())
      return;
    __syncthreads();
  }
}

template <class Block>
void launch_attention(Stream& stream, const Attention& a, int tiles) {
  const dim3 blocks(tiles * a.batch.shape.kv_heads, Block::kTileBlocks);
  // Blocks that launch early go to any multiprocessor with free resources. If two on each are
  // enough, ask for so much shared memory that a third cannot fit.
  const bool spread = stream.overlap && static_cast<int>(blocks.x) <= 2 * stream.multiprocessors;
  const int shared_bytes =
      std::max(Block::kSharedBytes, spread ? stream.shared_bytes / 3 + 1024 : 0);
  stream.launch(tiled_attention_kernel<Block>, {blocks, Block::kThreads, shared_bytes}, a);
}

template <class MmaTraits, class Shape>
using PagedAttention = TiledAttention<MmaTraits, Shape, PagedKeys<Shape>>;

template <class MmaTraits, bool kSplit>
void attend_tiled(Stream& stream, const Attention& a) {
  stream.note(kSplit ? "attention/mma-split" : "attention/mma");
  with_key_size(a.batch.shape.size, [&](auto size) {
    using Plain = PagedAttention<MmaTraits, AttentionShape<MmaTraits, size(), kSplit>>;
    // Latent keys are always f16.
    using Converting =
        PagedAttention<MmaTraits,
                       AttentionShape<MmaTraits, size(), kSplit, size() != kLatentKeySize>>;
    const int splits = Plain::kTakesSplitsInTurn ? a.batch.split_blocks : a.batch.possible_splits();
    const int tiles = kSplit ? splits : a.batch.prefill_count;
    (needs_conversion(a.cache) ? launch_attention<Converting> : launch_attention<Plain>)(stream, a,
                                                                                         tiles);
  });
}

template <class MmaTraits, bool kSplit>
void attend_selected_tiled(Stream& stream, const Attention& a) {
  if (!selects_shared_rows(a))
    return (kSplit ? attend_selected_splits_scalar : attend_selected_scalar)(stream, a);
  stream.note(kSplit ? "attention/selected-mma-split" : "attention/selected-mma");
  using Shape = AttentionShape<MmaTraits, 512, kSplit>;
  launch_attention<TiledAttention<MmaTraits, Shape, ListedKeys<Shape>>>(
      stream, a, a.token_tiles(Shape::kQueries) * (kSplit ? a.token_splits : 1));
}

}  // namespace tessera::gpu
