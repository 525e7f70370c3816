// The two key loaders of attention_tiled.cuh, paged and listed. A round is `Shape::kKeys` keys.
//
//   kPlanned                  Whether the keys are known before await_inputs().
//   tile_of(a, index)         The block's queries, which are always known by then.
//   begin(), end()            The block's rounds.
//   rows(round, values)       Where a stage's rows are. The whole block must call it.
//   written(round)            How many of them exist. The others can be read, but may hold NaN.
//   masks(round)              Whether some key of the round is hidden from some query.
//   visible(query)            A query's VisibleKeys.
#pragma once

#include "kernels/arch/gpu/fragments.cuh"
#include "kernels/attention/gpu/attention.cuh"

namespace tessera::gpu {

// Calls visit(index, key, chunk) for this thread's share of a round, in runs of kRun chunks.
// `index` counts its chunks.
template <class Shape, int kRun, class Visit>
GPU_INLINE void each_run(Visit visit) {
  constexpr int kRowRuns = Shape::Tile::kChunks / kRun, kPassKeys = Shape::kThreads / kRowRuns;
  static_assert(Shape::kLatent || Shape::kKeys % kPassKeys == 0);
  const unsigned thread = pinned<unsigned>(threadIdx.x);
  if constexpr (Shape::kLatent) {  // Threads do not divide its rows. Spare ones repeat a chunk.
    constexpr int kRuns = Shape::kKeys * kRowRuns;
#pragma unroll
    for (int pass = 0; pass < ceil_div(kRuns, Shape::kThreads); ++pass) {
      const unsigned run = min(pass * Shape::kThreads + thread, kRuns - 1U);
      visit(pass * kRun, static_cast<int>(run / kRowRuns), static_cast<int>(run % kRowRuns * kRun));
    }
  } else {
#pragma unroll
    for (int pass = 0; pass < Shape::kKeys / kPassKeys; ++pass)
      visit(pass * kRun, pass * kPassKeys + static_cast<int>(thread / kRowRuns),
            static_cast<int>(thread % kRowRuns * kRun));
  }
}

// The pages that the plan lists.
template <class Shape>
class PagedKeys {
  static constexpr bool kConverts = Shape::kConverts;
  static constexpr int kKeys = Shape::kKeys;
  static constexpr int kPageRounds = kPageTokens / kKeys;

 public:
  static constexpr bool kPlanned = true;
  static constexpr bool kValuesAreKeys = Shape::kLatent;
  static constexpr int kTileBlocks = Shape::kSplit ? 1 : kPrefillQueries / Shape::kQueries;
  static constexpr int kSharedBytes = 0;

  GPU_INLINE static QueryTile tile_of(const Attention& a, int index) {
    QueryTile tile = (Shape::kSplit ? a.batch.splits : a.batch.prefill)[index];
    if constexpr (kTileBlocks > 1) {
      tile.first_query += blockIdx.y * Shape::kQueries;
      tile.queries =
          min(tile.queries - static_cast<int>(blockIdx.y) * Shape::kQueries, Shape::kQueries);
    }
    return tile;
  }

  GPU_INLINE void prefetch_first() const {
    for (const bool values : {false, true}) {
      const CacheBlock first = block(tile_.begin, values);
      for (int byte = 128 * threadIdx.x; byte < first.bytes(); byte += 128 * Shape::kThreads)
        prefetch(first.data + byte);
    }
  }

  GPU_INLINE PagedKeys(const Attention& a, const QueryTile& tile, int /*index*/, int kv_head)
      : a_(a),
        tile_(tile),
        kv_head_(kv_head),
        first_clear_(
            ceil_div(first_key(a.position(tile, tile.queries - 1), a.batch.shape.window), kKeys)),
        end_clear_((visible(0).last + 1) / kKeys) {
    // On AMD's cards, the cache's types would leave too few scalar registers.
    if constexpr (kConverts) first_clear_ = pinned(first_clear_), end_clear_ = pinned(end_clear_);
  }

  GPU_INLINE KvLayer cache() const {
    return kConverts ? a_.cache : KvLayer{a_.cache.keys, a_.cache.values};
  }
  GPU_INLINE int begin() const { return tile_.begin * kPageRounds; }
  GPU_INLINE int end() const { return tile_.end * kPageRounds; }
  GPU_INLINE VisibleKeys visible(int query) const {
    const int position = a_.position(tile_, query), window = a_.batch.shape.window;
    if constexpr (Shape::kSplit) return {position, window > 0 ? window : 1U << 30};
    return VisibleKeys::from(position, tile_.sees_to, window);
  }
  GPU_INLINE bool masks(int round) const { return round < first_clear_ || round >= end_clear_; }

  GPU_INLINE int written(int round) const { return tile_.length - round * kKeys; }
  GPU_INLINE TensorType type(bool values) const {
    return values ? cache().value_type : cache().key_type;
  }

  struct Rows {
    CacheBlock block;
    int start;

    GPU_INLINE int index(int key, int chunk) const {
      return start + key * Shape::kKeySize + 8 * chunk;
    }
    GPU_INLINE const uint16_t* halves(int key, int chunk) const {
      return block.halves(start) + (key * Shape::kKeySize + 8 * chunk);
    }
  };

  GPU_INLINE Rows rows(unsigned round, bool values) const {
    const int start = round % kPageRounds * kKeys * Shape::kKeySize;
    if (a_.key_tiles_loaded != nullptr && !values && start == 0 && threadIdx.x + blockIdx.y == 0)
      atomicAdd(a_.key_tiles_loaded, 1ULL * (Shape::kSplit ? a_.rows_in_split(tile_) : 1));
    return {block(round / kPageRounds, values), start};
  }

 private:
  GPU_INLINE CacheBlock block(int key_tile, bool values) const {
    return {cache(),
            values,
            {0, a_.batch.shape.kv_heads, Shape::kKeySize},
            a_.batch.pages[tile_.page_table + key_tile],
            kv_head_};
  }

  const Attention& a_;
  const QueryTile& tile_;
  const int kv_head_;
  int first_clear_, end_clear_;  // The rounds that every query sees whole.
};

// One token's KeyList, of f16 rows that are key and value at once.
template <class Shape>
class ListedKeys {
  static constexpr int kKeys = Shape::kKeys;
  // Finding a row takes two dependent loads, so every thread finds one at the same time.
  static constexpr int kFoundRounds = Shape::kThreads / kKeys;
  static_assert(!Shape::kSplit || KeyList::kRun % kKeys == 0);

 public:
  static constexpr bool kPlanned = false;
  static constexpr bool kValuesAreKeys = true;
  static constexpr int kTileBlocks = 1;
  static constexpr int kSharedBytes = Shape::kThreads * sizeof(void*);

  GPU_INLINE static QueryTile tile_of(const Attention& a, int index) {
    return token_tile(a.batch, Shape::kSplit ? index / a.token_splits : index, Shape::kQueries);
  }

  GPU_INLINE ListedKeys(const Attention& a, const QueryTile& tile, int index, int kv_head)
      : list_(a, tile), kv_head_(kv_head), end_(ceil_div(list_.count(), kKeys)) {
    if constexpr (Shape::kSplit) {
      const int rounds = list_.split_keys() / kKeys;
      begin_ = index % a.token_splits * rounds;
      end_ = min(end_, begin_ + rounds);
    }
  }

  GPU_INLINE int begin() const { return begin_; }
  GPU_INLINE int end() const { return end_; }
  GPU_INLINE VisibleKeys visible(int /*query*/) const { return {list_.count() - 1}; }
  GPU_INLINE bool masks(int round) const { return (round + 1) * kKeys > list_.count(); }

  GPU_INLINE int written(int round) const { return list_.count() - round * kKeys; }

  struct Rows {
    const uint16_t* const* starts;

    GPU_INLINE const uint16_t* halves(int key, int chunk) const { return starts[key] + 8 * chunk; }
  };

  GPU_INLINE Rows rows(int round, bool /*values*/) const {
    auto* found = reinterpret_cast<const uint16_t**>(dynamic_shared() + Shape::kSharedBytes);
    const int within = static_cast<unsigned>(round - begin_) % kFoundRounds;
    if (within == 0) {
      found[threadIdx.x] = list_.halves(round * kKeys + threadIdx.x, kv_head_);
      __syncthreads();
    }
    return {found + within * kKeys};
  }

 private:
  const KeyList list_;
  const int kv_head_;
  int begin_ = 0;
  int end_;
};

}  // namespace tessera::gpu
