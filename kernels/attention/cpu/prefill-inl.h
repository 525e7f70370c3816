// Flash attention for a tile of many queries and one KV head.
//
// Layout    A vector's lanes are queries, so queries, scores and results are held transposed, in
//           blocks of two vectors, and softmax never sums across lanes.
// Work      Each tile of keys is converted to f32 once, for all of the blocks. A block takes only
//           the keys that one of its tokens sees, and masks only those that another does not.
// Numerics  f32 throughout, with an online softmax over tiles of keys.
#if defined(TESSERA_TILE_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_TILE_ATTENTION_INL_H
#undef TESSERA_TILE_ATTENTION_INL_H
#else
#define TESSERA_TILE_ATTENTION_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "kernels/arch/cpu/vectors-inl.h"
#include "kernels/attention/cpu/cache-inl.h"
#include "kernels/attention/cpu/key_tiles.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

class TileAttention {
 public:
  static size_t scratch_floats(size_t size) {
    return (2 * kTileQueries + kPageTokens) * size + KeyTiles::scratch_floats(size) +
           reader_floats(size);
  }

  TileAttention(const AttentionArgs& args, const QueryTile& tile, int kv_head, float* scratch)
      : args_(args),
        tile_(tile),
        kv_head_(kv_head),
        group_(args.batch.group()),
        size_(args.batch.shape().size),
        value_size_(value_size(args.batch.shape().size)),
        queries_(tile.tokens * group_),
        page_(scratch),
        gathered_(page_ + kPageTokens * size_),
        scales_(gathered_ + KeyTiles::scratch_floats(size_)) {
    scratch = scales_ + reader_floats(size_);
    for (int first = 0; first < queries_; first += kWidth, scratch += size_ * 2 * kWidth)
      start(blocks_[block_count_++], first, scratch);
  }

  void run(Context& context) {
    const std::span blocks(blocks_, block_count_);
    const KeyTiles key_tiles(args_, tile_, kv_head_);
    for (int index = 0; index < key_tiles.count(); ++index) {
      const KeyTile seen = key_tiles.load(index, context, gathered_);
      convert(seen.page.keys, seen);
      for (Block& block : blocks) score(block, seen);
      if (seen.page.values != seen.page.keys) convert(seen.page.values, seen);
      for (Block& block : blocks) add_values(block);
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
    HWY_ALIGN float decays[kWidth];  // This tile's rescaling of earlier keys' weights.
    float* queries;                  // [size][kWidth], times the scale.
    float* results;                  // [size][kWidth]
    int first;
    size_t begin, end;  // The keys of the current tile that it takes.
  };

  float* head_of(Tensor tensor, int query, size_t size) const {
    return row_of(tensor, tile_.row + query / group_) + (kv_head_ * group_ + query % group_) * size;
  }

  // Lanes past the tile's last query repeat it.
  void start(Block& block, int first, float* scratch) const {
    block.first = first;
    block.queries = scratch;
    block.results = scratch + size_ * kWidth;
    std::fill_n(block.results, size_ * kWidth, 0.0F);
    const float scale = args_.options.scale;
    for (int lane = 0; lane < kWidth; ++lane) {
      const int query = std::min(first + lane, queries_ - 1);
      const float* head = head_of(args_.queries, query, size_);
      for (size_t i = 0; i < size_; ++i) scratch[i * kWidth + lane] = head[i] * scale;
      block.positions[lane] = tile_.position + query / group_;
      block.peaks[lane] = sink_of(args_.options, kv_head_ * group_ + query % group_);
      block.totals[lane] = 1;
    }
  }

  void convert(CacheBlock block, const KeyTile& seen) const {
    const size_t count = seen.keys * size_;
    with_reader(block, seen.first_slot * size_, count, scales_,
                [count, to = page_](auto read) HWY_ATTR {
                  for (size_t i = 0; i < count; i += kLanes) hn::Store(read(i), kF32, to + i);
                });
  }

  HWY_FLATTEN void score(Block& block, const KeyTile& seen) const {
    block.begin = seen.begin_for(block.positions[0]);
    block.end = seen.end_for(block.positions[kWidth - 1]);
    if (block.begin >= block.end) return;
    const auto queries = [from = block.queries](size_t i, size_t v)
                             HWY_ATTR { return hn::Load(kF32, from + i * kWidth + v * kLanes); };
    in_blocks<6, 4, 1>(block.end - block.begin, [&]<size_t kKeys>(size_t offset) HWY_ATTR {
      const size_t first = block.begin + offset;
      Floats sums[kKeys][2];
      for_each_sum(sums, [](size_t, size_t, Floats& sum) HWY_ATTR { sum = hn::Zero(kF32); });
      accumulate(page_ + first * size_, size_, 1, queries, size_, sums);
      for_each_sum(sums, [&](size_t key, size_t v, Floats& sum) HWY_ATTR {
        hn::Store(sum, kF32, block.weights[first + key] + v * kLanes);
      });
    });
    for (size_t lane = 0; lane < kWidth; lane += kLanes) {
      mask(block, lane, seen, block.begin, seen.begin_for(block.positions[lane + kLanes - 1]));
      mask(block, lane, seen, seen.end_for(block.positions[lane]), block.end);
      softmax(block, lane);
    }
  }

  // Masks the keys in [begin, end) that are in a query's future or behind its sliding window.
  static void mask(Block& block, size_t lane, const KeyTile& seen, size_t begin, size_t end) {
    const hn::ScalableTag<int32_t> ints;
    const auto positions = hn::Load(ints, block.positions + lane);
    const auto youngest = hn::Set(ints, seen.bidirectional ? INT32_MIN : 0);
    const auto oldest = hn::Set(ints, seen.window > 0 ? seen.window - 1 : INT32_MAX);
    for (size_t key = std::max(begin, block.begin); key < std::min(end, block.end); ++key) {
      const auto age = hn::Sub(positions, hn::Set(ints, seen.position + static_cast<int>(key)));
      const auto hidden = hn::RebindMask(kF32, hn::Or(hn::Lt(age, youngest), hn::Gt(age, oldest)));
      float* scores = block.weights[key] + lane;
      hn::Store(hn::IfThenElse(hidden, hn::Set(kF32, -INFINITY), hn::Load(kF32, scores)), kF32,
                scores);
    }
  }

  static void softmax(Block& block, size_t lane) {
    const size_t end = block.end;
    const Floats old_peak = hn::Load(kF32, block.peaks + lane);
    Floats peak = old_peak;
    for (size_t key = block.begin; key < end; ++key)
      peak = hn::Max(peak, hn::Load(kF32, block.weights[key] + lane));
    Floats total = hn::Zero(kF32);
    for (size_t key = block.begin; key < end; ++key) {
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

  HWY_FLATTEN void add_values(Block& block) const {
    if (block.begin >= block.end) return;
    const size_t keys = block.end - block.begin;
    const float* values = page_ + block.begin * size_;
    const auto weights = [from = &block.weights[block.begin]](size_t key, size_t v)
                             HWY_ATTR { return hn::Load(kF32, from[key] + v * kLanes); };
    in_blocks<6, 4, 2>(value_size_, [&]<size_t kColumns>(size_t first) HWY_ATTR {
      float* results = block.results + first * kWidth;
      Floats sums[kColumns][2];
      for_each_sum(sums, [&](size_t i, size_t v, Floats& sum) HWY_ATTR {
        sum = hn::Mul(hn::Load(kF32, results + i * kWidth + v * kLanes),
                      hn::Load(kF32, block.decays + v * kLanes));
      });
      accumulate(values + first, 1, size_, weights, keys, sums);
      for_each_sum(sums, [&](size_t i, size_t v, Floats& sum)
                             HWY_ATTR { hn::Store(sum, kF32, results + i * kWidth + v * kLanes); });
    });
  }

  void finish(const Block& block) const {
    for (int lane = 0; lane < std::min(kWidth, queries_ - block.first); ++lane) {
      float* head = head_of(args_.out, block.first + lane, value_size_);
      const float inverse = 1 / block.totals[lane];
      for (size_t i = 0; i < value_size_; ++i) head[i] = block.results[i * kWidth + lane] * inverse;
    }
  }

  Block blocks_[kTileQueries / kWidth];
  const AttentionArgs& args_;
  const QueryTile& tile_;
  int kv_head_, group_;
  size_t size_, value_size_;
  int queries_;
  size_t block_count_ = 0;
  float* page_;  // A tile's keys, then its values: [key][size].
  float* gathered_;
  float* scales_;
};

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
