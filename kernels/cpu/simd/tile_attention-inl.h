// Flash attention for a tile of several tokens and one KV head.
//
// Layout    A vector's lanes are queries, so queries, scores and results are held transposed, in
//           blocks of two vectors, and softmax never sums across lanes.
// Work      Each visible page is converted to f32 once, for all of the tile's blocks. A block stops
//           at its own last key, and only keys past its first token are masked.
// Numerics  f32 throughout, with an online softmax over pages.
#if defined(TESSERA_TILE_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_TILE_ATTENTION_INL_H
#undef TESSERA_TILE_ATTENTION_INL_H
#else
#define TESSERA_TILE_ATTENTION_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/simd/cache-inl.h"
#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

class TileAttention {
 public:
  static size_t scratch_floats(size_t size) {
    return (2 * kTileQueries + kPageTokens) * size + reader_floats(size);
  }

  TileAttention(const AttentionArgs& args, const QueryTile& tile, int kv_head, float* scratch)
      : args_(args),
        tile_(tile),
        kv_head_(kv_head),
        group_(args.batch.group()),
        size_(args.batch.shape().size),
        queries_(tile.tokens * group_),
        page_(scratch),
        scales_(scratch + scratch_floats(size_) - reader_floats(size_)) {
    scratch += kPageTokens * size_;
    for (int first = 0; first < queries_; first += kWidth, scratch += size_ * 2 * kWidth)
      start(blocks_[block_count_++], first, scratch);
  }

  void run(Context& context) {
    const std::span blocks(blocks_, block_count_);
    for (int page = 0; page < tile_.visible_pages(); ++page) {
      context.loaded_key_tile();
      const CachePage cached = args_.batch.find(args_.cache, tile_, page, kv_head_);
      convert(cached.keys, page);
      for (Block& block : blocks) score(block, page);
      convert(cached.values, page);
      for (Block& block : blocks) add_values(block, page);
    }
    for (const Block& block : blocks) finish(block);
  }

 private:
  static constexpr int kWidth = 2 * kLanes;

  struct Block {
    HWY_ALIGN float weights[kPageTokens][kWidth];
    HWY_ALIGN int32_t positions[kWidth];
    HWY_ALIGN float peaks[kWidth];
    HWY_ALIGN float totals[kWidth];
    HWY_ALIGN float decays[kWidth];  // What the page did to the weights of earlier keys.
    float* queries;                  // [size][kWidth], times the scale.
    float* results;                  // [size][kWidth]
    int first;

    size_t keys_in(int page) const {
      return std::clamp(positions[kWidth - 1] + 1 - page * kPageTokens, 0, kPageTokens);
    }
  };

  float* head_of(Tensor tensor, int query) const {
    return row_of(tensor, tile_.row + query / group_) +
           (kv_head_ * group_ + query % group_) * size_;
  }

  // Lanes past the tile's last query repeat it.
  void start(Block& block, int first, float* scratch) const {
    block.first = first;
    block.queries = scratch;
    block.results = scratch + size_ * kWidth;
    std::fill_n(block.results, size_ * kWidth, 0.0F);
    const float scale = args_.scale;
    for (int lane = 0; lane < kWidth; ++lane) {
      const int query = std::min(first + lane, queries_ - 1);
      const float* head = head_of(args_.queries, query);
      for (size_t i = 0; i < size_; ++i) scratch[i * kWidth + lane] = head[i] * scale;
      block.positions[lane] = tile_.position + query / group_;
      block.peaks[lane] = -INFINITY;
      block.totals[lane] = 0;
    }
  }

  void convert(CacheBlock block, int page) const {
    const size_t count = tile_.end_slot(page) * size_;
    with_reader(block, count, scales_, [count, to = page_](auto read) HWY_ATTR {
      for (size_t i = 0; i < count; i += kLanes) hn::Store(read(i), kF32, to + i);
    });
  }

  HWY_FLATTEN void score(Block& block, int page) const {
    const size_t keys = block.keys_in(page);
    if (keys == 0) return;
    const auto queries = [from = block.queries](size_t i, size_t v)
                             HWY_ATTR { return hn::Load(kF32, from + i * kWidth + v * kLanes); };
    in_blocks<6, 4, 1>(keys, [&]<size_t kKeys>(size_t first) HWY_ATTR {
      Floats sums[kKeys][2];
      for_each_sum(sums, [](size_t, size_t, Floats& sum) HWY_ATTR { sum = hn::Zero(kF32); });
      accumulate(page_ + first * size_, size_, 1, queries, size_, sums);
      for_each_sum(sums, [&](size_t key, size_t v, Floats& sum) HWY_ATTR {
        hn::Store(sum, kF32, block.weights[first + key] + v * kLanes);
      });
    });
    for (size_t lane = 0; lane < kWidth; lane += kLanes) {
      mask_future(block, lane, page);
      softmax(block, lane, keys);
    }
  }

  static void mask_future(Block& block, size_t lane, int page) {
    const hn::ScalableTag<int32_t> ints;
    const int start = page * kPageTokens;
    const auto positions = hn::Load(ints, block.positions + lane);
    for (size_t key = std::max(0, block.positions[lane] + 1 - start); key < block.keys_in(page);
         ++key) {
      const auto future =
          hn::RebindMask(kF32, hn::Gt(hn::Set(ints, start + static_cast<int>(key)), positions));
      float* scores = block.weights[key] + lane;
      hn::Store(hn::IfThenElse(future, hn::Set(kF32, -INFINITY), hn::Load(kF32, scores)), kF32,
                scores);
    }
  }

  static void softmax(Block& block, size_t lane, size_t keys) {
    const Floats old_peak = hn::Load(kF32, block.peaks + lane);
    Floats peak = old_peak;
    for (size_t key = 0; key < keys; ++key)
      peak = hn::Max(peak, hn::Load(kF32, block.weights[key] + lane));
    Floats total = hn::Zero(kF32);
    for (size_t key = 0; key < keys; ++key) {
      const Floats weight = exp_or_zero(hn::Sub(hn::Load(kF32, block.weights[key] + lane), peak));
      hn::Store(weight, kF32, block.weights[key] + lane);
      total = hn::Add(total, weight);
    }
    const Floats decay = exp_or_zero(hn::Sub(old_peak, peak));
    hn::Store(peak, kF32, block.peaks + lane);
    hn::Store(decay, kF32, block.decays + lane);
    hn::Store(hn::MulAdd(hn::Load(kF32, block.totals + lane), decay, total), kF32,
              block.totals + lane);
  }

  HWY_FLATTEN void add_values(Block& block, int page) const {
    const size_t keys = block.keys_in(page);
    if (keys == 0) return;
    const auto weights = [&](size_t key, size_t v)
                             HWY_ATTR { return hn::Load(kF32, block.weights[key] + v * kLanes); };
    in_blocks<6, 4, 2>(size_, [&]<size_t kColumns>(size_t first) HWY_ATTR {
      float* results = block.results + first * kWidth;
      Floats sums[kColumns][2];
      for_each_sum(sums, [&](size_t i, size_t v, Floats& sum) HWY_ATTR {
        sum = hn::Mul(hn::Load(kF32, results + i * kWidth + v * kLanes),
                      hn::Load(kF32, block.decays + v * kLanes));
      });
      accumulate(page_ + first, 1, size_, weights, keys, sums);
      for_each_sum(sums, [&](size_t i, size_t v, Floats& sum)
                             HWY_ATTR { hn::Store(sum, kF32, results + i * kWidth + v * kLanes); });
    });
  }

  void finish(const Block& block) const {
    for (int lane = 0; lane < std::min(kWidth, queries_ - block.first); ++lane) {
      float* head = head_of(args_.out, block.first + lane);
      const float inverse = 1 / block.totals[lane];
      for (size_t i = 0; i < size_; ++i) head[i] = block.results[i * kWidth + lane] * inverse;
    }
  }

  Block blocks_[kTileQueries / kWidth];
  const AttentionArgs& args_;
  const QueryTile& tile_;
  int kv_head_, group_;
  size_t size_;
  int queries_;
  size_t block_count_ = 0;
  float* page_;  // The page's keys, then its values: [key][size].
  float* scales_;
};

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
