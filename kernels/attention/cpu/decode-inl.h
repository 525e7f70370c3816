// Attention for one token and one KV head, over a range of key tiles.
//
// Layout    A vector's lanes lie along a head. Keys and values are read straight from the cache.
// Work      Up to four query heads share each load, and further ones find it in the nearest cache.
// Numerics  f32 throughout. Ranges depend only on the length, and merge in order.
#if defined(TESSERA_TOKEN_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_TOKEN_ATTENTION_INL_H
#undef TESSERA_TOKEN_ATTENTION_INL_H
#else
#define TESSERA_TOKEN_ATTENTION_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <cmath>

#include "kernels/arch/cpu/vectors-inl.h"
#include "kernels/attention/cpu/cache-inl.h"
#include "kernels/attention/cpu/key_tiles.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

// The running softmax and output of one KV head's queries over some keys. It views floats() floats.
class Partial {
 public:
  static size_t floats(size_t heads, size_t size) { return heads * (size + 2); }

  Partial(float* data, size_t heads, size_t size) : data_(data), heads_(heads), size_(size) {}

  void clear() const {
    std::fill_n(data_, heads_ * size_, 0.0F);
    std::fill_n(&peak(0), heads_, kNoSink);
    std::fill_n(&total(0), heads_, 1.0F);
  }

  // Call this before adding any keys.
  void add_sink(size_t head, float score) const { peak(head) = score; }

  // `scratch` holds reader_floats() floats.
  void add_keys(const float* queries, float scale, const KeyTile& tile, float* scratch) const {
    const size_t keys = tile.keys;
    const size_t start = tile.first_slot * size_;
    in_blocks<4, 3, 2, 1>(heads_, [&]<size_t kHeads>(size_t first) HWY_ATTR {
      HWY_ALIGN float weights[kHeads][kPageTokens];
      float decays[kHeads];
      with_reader(tile.page.keys, start, keys * size_, scratch,
                  [&](auto read) HWY_ATTR { score(queries + first * size_, read, tile, weights); });
      for (size_t head = 0; head < kHeads; ++head)
        decays[head] = softmax(first + head, scale, keys, weights[head]);
      with_reader(tile.page.values, start, keys * size_, scratch, [&](auto read) HWY_ATTR {
        add_values(weights, decays, read, keys, result(first));
      });
    });
  }

  void merge(const Partial& other) const {
    for (size_t head = 0; head < heads_; ++head) {
      const float top = std::max(peak(head), other.peak(head));
      const float own = std::exp(peak(head) - top);
      const float theirs = std::exp(other.peak(head) - top);
      peak(head) = top;
      total(head) = total(head) * own + other.total(head) * theirs;
      for (size_t i = 0; i < size_; i += kLanes) {
        const Floats kept = hn::Mul(hn::LoadU(kF32, result(head) + i), hn::Set(kF32, own));
        hn::StoreU(hn::MulAdd(hn::LoadU(kF32, other.result(head) + i), hn::Set(kF32, theirs), kept),
                   kF32, result(head) + i);
      }
    }
  }

  void finish(float* out) const {
    for (size_t head = 0; head < heads_; ++head)
      for (size_t i = 0; i < columns(); i += kLanes)
        hn::StoreU(hn::Div(hn::LoadU(kF32, result(head) + i), hn::Set(kF32, total(head))), kF32,
                   out + head * columns() + i);
  }

 private:
  size_t columns() const { return value_size(static_cast<int>(size_)); }
  float* result(size_t head) const { return data_ + head * size_; }
  float& peak(size_t head) const { return data_[heads_ * size_ + head]; }
  float& total(size_t head) const { return data_[heads_ * (size_ + 1) + head]; }

  // Computes q k^T. Also prefetches the values, whose later order of use defeats the hardware's
  // prefetcher.
  template <size_t kHeads, class Reader>
  HWY_FLATTEN void score(const float* queries, Reader keys, const KeyTile& tile,
                         float (&scores)[kHeads][kPageTokens]) const {
    const size_t size = size_;
    const size_t value_bytes = value_offset(tile.page.values.type(), size);
    const int8_t* values = tile.page.values.codes(tile.first_slot * size);
    in_blocks<2, 1>(tile.keys, [&]<size_t kKeys>(size_t first) HWY_ATTR {
      for (size_t i = 0; i < kKeys * value_bytes; i += 64)
        hwy::Prefetch(values + first * value_bytes + i);
      Floats sums[kHeads][kKeys];
      for_each_sum(sums, [](size_t, size_t, Floats& sum) HWY_ATTR { sum = hn::Zero(kF32); });
      for (size_t i = 0; i < size; i += kLanes) {
        for_each_sum(sums, [&](size_t head, size_t key, Floats& sum) HWY_ATTR {
          sum = hn::MulAdd(hn::LoadU(kF32, queries + head * size + i),
                           keys((first + key) * size + i), sum);
        });
      }
      for_each_sum(sums, [&](size_t head, size_t key, Floats& sum)
                             HWY_ATTR { scores[head][first + key] = hn::ReduceSum(kF32, sum); });
    });
  }

  // One online softmax update: turns scores into weights, and returns the factor that rescales
  // earlier keys.
  float softmax(size_t head, float scale, size_t keys, float* weights) const {
    for (size_t key = 0; key < keys; ++key) weights[key] *= scale;
    std::fill(weights + keys, weights + kPageTokens, -INFINITY);
    Floats peaks = hn::Set(kF32, peak(head));
    for (size_t key = 0; key < keys; key += kLanes)
      peaks = hn::Max(peaks, hn::Load(kF32, weights + key));
    peaks = hn::MaxOfLanes(kF32, peaks);
    Floats totals = hn::Zero(kF32);
    for (size_t key = 0; key < keys; key += kLanes) {
      const Floats weight = exp_or_zero(hn::Sub(hn::Load(kF32, weights + key), peaks));
      hn::Store(weight, kF32, weights + key);
      totals = hn::Add(totals, weight);
    }
    const float decay = hn::GetLane(exp_or_zero(hn::Sub(hn::Set(kF32, peak(head)), peaks)));
    peak(head) = hn::GetLane(peaks);
    total(head) = total(head) * decay + hn::ReduceSum(kF32, totals);
    return decay;
  }

  template <size_t kHeads, class Reader>
  HWY_FLATTEN void add_values(const float (&weights)[kHeads][kPageTokens], const float* decays,
                              Reader values, size_t keys, float* results) const {
    const size_t size = size_;
    in_blocks<(kHeads > 2 ? 2 : 4), 1>(
        columns() / kLanes, [&]<size_t kVectors>(size_t first) HWY_ATTR {
          Floats sums[kHeads][kVectors];
          for_each_sum(sums, [&](size_t head, size_t v, Floats& sum) HWY_ATTR {
            sum = hn::Mul(hn::LoadU(kF32, results + head * size + (first + v) * kLanes),
                          hn::Set(kF32, decays[head]));
          });
          const auto value = [&](size_t key, size_t v)
                                 HWY_ATTR { return values(key * size + (first + v) * kLanes); };
          accumulate(&weights[0][0], kPageTokens, 1, value, keys, sums);
          for_each_sum(sums, [&](size_t head, size_t v, Floats& sum) HWY_ATTR {
            hn::StoreU(sum, kF32, results + head * size + (first + v) * kLanes);
          });
        });
  }

  float* data_;
  size_t heads_, size_;
};

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
