// Attention to listed rows of the cache, with keys and values of their own. slabs.cuh has
// `MmaTraits`.
//
// Shapes    queries, out [tokens, heads, D] f16; D in {128, 256}; any cache type; no window.
// Work      A warp takes up to 16 query heads of one token and KV head through its list, or through
//           a split of it, 16 keys a round. Keys and then values go from the cache straight into
//           fragments, through a ring of registers. Warps never wait for each other, but those of a
//           block have neighbouring tokens, so L1 serves the rows that they share. One KV head runs
//           after the other, and lists rise, so that the card sweeps the cache together.
// Numerics  f32 scores, softmax and sums; probabilities are rounded to f16 once.
// Roofline  4D bytes for each key and KV head, from L2. 2,051 keys of 2 heads at D = 256 are
//           4.2 MB: 0.76 us a token at 5.5 TB/s, less what L1 serves.
#pragma once

#include <algorithm>

#include "kernels/arch/gpu/slabs.cuh"
#include "kernels/attention/gpu/attention.cuh"
#include "kernels/sparse_attention/gpu/block_selection.h"

namespace tessera::gpu {

// One KV head's rows of a cache, by their *slots*: their numbers among the rows of all blocks.
template <class MmaTraits, int kSize, bool kConverts>
class CacheSlabs {
 public:
  struct Slots {
    unsigned at[MmaTraits::kLaneRows];
  };

  GPU_INLINE CacheSlabs(const KvLayer& cache, bool values)
      : data_(static_cast<const uint8_t*>(values ? cache.values : cache.keys)),
        type_(!kConverts ? TensorType::F16
              : values   ? cache.value_type
                         : cache.key_type) {}

  // A quantised piece is then two words of codes and their scale.
  GPU_INLINE Slab fetch(const Slots& slots, int index) const {
    Slab slab;
#pragma unroll
    for (int i = 0; i < kSlabPieces; ++i) {
      const unsigned slot = slots.at[i % MmaTraits::kLaneRows];
      const int column = MmaTraits::chunk(i) * kPieceColumns;
      if (has_scales(type_)) {
        const auto codes =
            load<uint2>(row(slot) + value_offset(type_, column + index * kSlabColumns));
        slab.pieces[i] = {{codes.x, codes.y, scales(slot)[index], 0}};
      } else {
        slab.pieces[i] = MmaTraits::load_piece(row(slot) + 2 * column + 2 * index * kSlabColumns);
      }
    }
    return slab;
  }

  GPU_INLINE Slab as_halves(Slab slab) const {
    if (type_ == TensorType::F16) return slab;
#pragma unroll
    for (int i = 0; i < kSlabPieces; ++i) {
      const Piece raw = slab.pieces[i];
      const int column = MmaTraits::chunk(i) * kPieceColumns;
      const auto scale = bits_as<__half2>(raw.at[2] * 0x10001);
      if (type_ == TensorType::BF16) {
        slab.pieces[i] = bf16_to_halves(raw);
      } else {
        const uint2 low = expand_word(type_, raw.at[0], column, scale);
        const uint2 high = expand_word(type_, raw.at[1], column, scale);
        slab.pieces[i] = {{low.x, low.y, high.x, high.y}};
      }
    }
    return slab;
  }

  GPU_INLINE void prefetch_rows(const Slots& slots) const {
    constexpr int kStep = 64;
#pragma unroll
    for (int i = 0; i < kSlabPieces; ++i)
#pragma unroll
      for (int first = 0; first < 2 * kSize; first += 4 * kStep)
        prefetch(row(slots.at[i % MmaTraits::kLaneRows]) +
                 value_offset(type_, (first + MmaTraits::chunk(i) * kStep) / 2));
  }

 private:
  GPU_INLINE const uint8_t* block(unsigned slot) const {
    return data_ + size_t{slot / kPageTokens} * cache_block_bytes(type_, kSize);
  }
  GPU_INLINE const uint8_t* row(unsigned slot) const {
    return has_scales(type_) ? block(slot) + slot % kPageTokens * value_offset(type_, kSize)
                             : data_ + size_t{slot} * 2 * kSize;
  }
  GPU_INLINE const uint16_t* scales(unsigned slot) const {
    return reinterpret_cast<const uint16_t*>(block(slot) + scale_offset(type_, kSize, 0)) +
           slot % kPageTokens * (kSize / kSlabColumns);
  }

  const uint8_t* data_;
  TensorType type_;
};

template <class MmaTraits, int kSize, bool kConverts>
class GatheredAttention {
  using Cache = CacheSlabs<MmaTraits, kSize, kConverts>;
  using Slots = typename Cache::Slots;
  static constexpr int kKeys = kFragmentRows;  // In one round.
  static constexpr int kSlabs = kSize / kSlabColumns;
  static constexpr int kAhead = std::min(kConverts ? 2 : MmaTraits::kSlabsAhead, kSlabs);
  static_assert(kSlabs % kAhead == 0 && kKeys == KeyList::kRun && kGatherLanes == kWarp);
  static_assert(kMaxGatherWarps * gather_warp_bytes(kSize) <= MmaTraits::kSharedBytes);

 public:
  // `index` counts the splits of all tiles, or else the tiles.
  GPU_INLINE GatheredAttention(const Attention& a, int index)
      : a_(a),
        index_(index),
        tile_(token_tile(a.batch, index / max(a.token_splits, 1), kSplitKvQueries)),
        pages_(a.batch.pages + a.batch.spans[a.batch.rows[tile_.span_row].span].page_table),
        keys_(a.options.selected.cache, false),
        values_(a.options.selected.cache, true) {}

  GPU_INLINE void run() {
    await_inputs();
    if (tile_.span_position < a_.options.selected.dense_length) return;
    const KeyList list(a_, tile_);
    const bool split = a_.token_splits > 0;
    const int begin = split ? index_ % a_.token_splits * list.split_keys() : 0;
    end_ = split ? min(begin + list.split_keys(), list.count()) : list.count();
    if (split && begin >= end_) return;
#pragma unroll
    for (float& best : best_) best = kNoScore;
    if (begin < end_) sweep(begin);
#pragma unroll
    for (float& total : total_) total = MmaTraits::reduce_row(total, Sum{});
    split ? write_partial() : write_output();
  }

 private:
  // Each lane reads back only what it wrote.
  GPU_INLINE static Piece* held_query(int slab, int fragment) {
    return reinterpret_cast<Piece*>(dynamic_shared() + warp_id() * gather_warp_bytes(kSize)) +
           (slab * kSlabFragments + fragment) * kWarp + lane_id();
  }

  GPU_INLINE void hold_queries() const {
    const auto rows = LaneRows<MmaTraits>::of_left([&](int query) {
      return a_.head(a_.queries, tile_, blockIdx.y, min(query, tile_.queries - 1));
    });
#pragma unroll
    for (int n = 0; n < kSlabs; ++n) {
      const Slab slab = rows.slab(n);
#pragma unroll
      for (int f = 0; f < kSlabFragments; ++f) *held_query(n, f) = MmaTraits::left_share(slab, f);
    }
  }

  // A round's positions. The last key stands in for those past it.
  GPU_INLINE Slots listed(int first) const {
    const SelectedKeys& selected = a_.options.selected;
    Slots positions;
#pragma unroll
    for (int i = 0; i < MmaTraits::kLaneRows; ++i) {
      const int index = min(first + MmaTraits::right_row(i), end_ - 1);
      positions.at[i] =
          selected.rows[static_cast<size_t>(tile_.span_row) * selected.capacity + index];
    }
    return positions;
  }

  GPU_INLINE Slots slots_of(Slots positions) const {
#pragma unroll
    for (unsigned& at : positions.at)
      at = (pages_[at / kPageTokens] * a_.batch.shape.kv_heads + blockIdx.y) * kPageTokens +
           at % kPageTokens;
    return positions;
  }

  // A round has a load for each slab of its keys, then of its values. The next round's follow.
  GPU_INLINE Slab fetch(int load_index, const Slots& now, const Slots& next) const {
    if (load_index < kSlabs) return keys_.fetch(now, load_index);
    if (load_index < 2 * kSlabs) return values_.fetch(now, load_index - kSlabs);
    return keys_.fetch(next, load_index - 2 * kSlabs);
  }

  GPU_INLINE void sweep(int begin) {
    Slots now = listed(begin);
    Slots coming = listed(begin + kKeys);
    hold_queries();
    now = slots_of(now);
    const Slots second = slots_of(coming);
    Slab ring[kAhead];
#pragma unroll
    for (int load_index = 0; load_index < kAhead; ++load_index)
      ring[load_index] = keys_.fetch(now, load_index);
    if (a_.token_splits > 0) {  // A split's rows come from memory, with few rounds to hide that in.
      values_.prefetch_rows(now);
      keys_.prefetch_rows(second);
      values_.prefetch_rows(second);
    }
#pragma unroll 1
    for (int first = begin; first < end_; first += kKeys) {
      asm volatile("" ::: "memory");  // There are no registers to keep the queries in.
      const Slots next = slots_of(coming);
      coming = listed(first + 2 * kKeys);
      Sums<float> scores[kSlabFragments] = {};
#pragma unroll
      for (int n = 0; n < kSlabs; ++n) {
        score(keys_.as_halves(ring[n % kAhead]), n, scores);
        ring[n % kAhead] = fetch(n + kAhead, now, next);
      }
      const auto weights = MmaTraits::left_from(online_softmax(scores, end_ - first));
#pragma unroll
      for (int n = 0; n < kSlabs; ++n) {
        accumulate_pv(values_.as_halves(ring[n % kAhead]), weights, out_[n]);
        ring[n % kAhead] = fetch(kSlabs + n + kAhead, now, next);
      }
      now = next;
    }
  }

  GPU_INLINE static void score(const Slab& keys, int n, Sums<float> (&scores)[kSlabFragments]) {
#pragma unroll
    for (int f = 0; f < kSlabFragments; ++f)
      MmaTraits::multiply(scores[f], MmaTraits::whole(MmaTraits::load_piece(held_query(n, f))),
                          MmaTraits::right(keys, f));
  }

  GPU_INLINE static void accumulate_pv(const Slab& values, typename MmaTraits::Fragment weights,
                                       Sums<float> (&out)[kSlabFragments]) {
#pragma unroll
    for (int f = 0; f < kSlabFragments; ++f)
      MmaTraits::multiply(out[f], weights, MmaTraits::transposed(MmaTraits::right(values, f)));
  }

  // Gives weights relative to each head's best score so far, and rescales what came before.
  GPU_INLINE Sums<float> online_softmax(const Sums<float> (&scores)[kSlabFragments], int keys) {
    Sums<float> weights;
#pragma unroll
    for (int e = 0; e < kLaneSums; ++e)
      weights.at[e] = MmaTraits::col(e) < keys ? (scores[0].at[e] + scores[1].at[e]) * a_.log2_scale
                                               : -INFINITY;
#pragma unroll
    for (int slot = 0; slot < MmaTraits::kLaneRows; ++slot) {
      const auto each = [slot](Sums<float>& sums, auto visit) {
#pragma unroll
        for (int e = 0; e < kLaneSums; ++e)
          if (MmaTraits::row_slot(e) == slot) visit(sums.at[e]);
      };
      float best = best_[slot];
      each(weights, [&](float score) { best = fmaxf(best, score); });
      best = MmaTraits::reduce_row(best, Max{});
      if (best != best_[slot]) {
        const float kept = fast_exp2(best_[slot] - best);
        best_[slot] = best;
        total_[slot] *= kept;
#pragma unroll
        for (auto& of_slab : out_)
#pragma unroll
          for (Sums<float>& sums : of_slab) each(sums, [&](float& sum) { sum *= kept; });
      }
      each(weights, [&](float& weight) { total_[slot] += weight = fast_exp2(weight - best); });
    }
    return weights;
  }

  // Calls write(column, first, second) for each pair of this lane's results for one of its heads.
  template <class Write>
  GPU_INLINE void for_each_pair(int slot, Write write) const {
#pragma unroll
    for (int n = 0; n < kSlabs; ++n)
#pragma unroll
      for (int f = 0; f < kSlabFragments; ++f)
#pragma unroll
        for (int e = 0; e < kLaneSums; e += 2)
          if (MmaTraits::row_slot(e) == slot)
            write(n * kSlabColumns + MmaTraits::column(f, e), out_[n][f].at[e],
                  out_[n][f].at[e + 1]);
  }

  GPU_INLINE void write_output() const {
#pragma unroll
    for (int slot = 0; slot < MmaTraits::kLaneRows; ++slot) {
      const int query = MmaTraits::row(2 * slot);
      if (query >= tile_.queries) continue;
      const float share =
          softmax_normaliser(a_, tile_, blockIdx.y, query, best_[slot], total_[slot]);
      auto* head = reinterpret_cast<uint32_t*>(
          __builtin_assume_aligned(a_.head(a_.out, tile_, blockIdx.y, query), sizeof(Piece)));
      for_each_pair(slot, [&](int column, float x, float y) {
        head[column / 2] = pack_halves(x * share, y * share);
      });
      if (MmaTraits::col(0) == 0) a_.set_row_scale(tile_, blockIdx.y, query);
    }
  }

  GPU_INLINE void write_partial() const {
#pragma unroll
    for (int slot = 0; slot < MmaTraits::kLaneRows; ++slot) {
      const int query = MmaTraits::row(2 * slot);
      if (query >= tile_.queries) continue;
      auto* partial = reinterpret_cast<float2*>(
          __builtin_assume_aligned(a_.partial(index_, blockIdx.y, query), sizeof(Piece)));
      for_each_pair(slot, [&](int column, float x, float y) { partial[column / 2] = {x, y}; });
      if (MmaTraits::col(0) == 0) partial[kSize / 2] = {best_[slot], total_[slot]};
    }
  }

  const Attention& a_;
  const int index_;
  const QueryTile tile_;
  const int32_t* const pages_;
  const Cache keys_, values_;
  int end_ = 0;
  Sums<float> out_[kSlabs][kSlabFragments] = {};
  float best_[MmaTraits::kLaneRows];
  float total_[MmaTraits::kLaneRows] = {};
};

template <class MmaTraits, int kSize, bool kConverts>
__global__ void __launch_bounds__(kMaxGatherWarps* kWarp) gathered_kernel(Attention a) {
  start_next_kernel();
  const int index = blockIdx.x * (blockDim.x / kWarp) + uniform_warp_id();
  if (index >= a.token_tiles(kSplitKvQueries) * max(a.token_splits, 1)) return await_inputs();
  GatheredAttention<MmaTraits, kSize, kConverts>(a, index).run();
}

template <class MmaTraits>
GatherKernel gathered_kernel_for(int size, bool converts) {
  if (size == 128)
    return converts ? gathered_kernel<MmaTraits, 128, true>
                    : gathered_kernel<MmaTraits, 128, false>;
  return converts ? gathered_kernel<MmaTraits, 256, true> : gathered_kernel<MmaTraits, 256, false>;
}

}  // namespace tessera::gpu
