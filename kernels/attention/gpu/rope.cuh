// Bias, head norms, RoPE and the cache write, for the heads of one token.
//
// A warp takes whole heads, and lane l their pairs l, l + 32 and so on. A lane's angles serve them
// all. Heads are numbered through q, then k, then v.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/attention/gpu/attention.h"
#include "kernels/quant/half.h"

namespace tessera::gpu {

// Unlike fminf, a comparison lets NaN through.
GPU_INLINE float limited(float x, float limit) {
  return fabsf(x) > limit ? copysignf(limit, x) : x;
}
GPU_INLINE uint16_t saturated(float x) { return to_half(limited(x, 65504)); }

// Stores one value in a cache that is not f16. A group of 32 is one value from every lane or, with
// adjacent pairs, a pair from each of 16 lanes.
inline __device__ __noinline__ void store_converted(CacheBlock block, int index, float value,
                                                    float partner, RopePairs pairs) {
  if (block.type == TensorType::BF16) {
    *block.halves(index) = float_to_bf16(limited(value, 65280));  // It is read as f16.
    return;
  }
  const bool split = pairs == RopePairs::kSplit, narrow = block.type == TensorType::Q4_0;
  // With the sign moved to the lowest bit, magnitudes keep their order and NaN is the largest.
  const auto rank = [](float x) { return bits_as<unsigned>(x) << 1 | bits_as<unsigned>(x) >> 31; };
  const auto larger = [](unsigned a, unsigned b) { return a > b ? a : b; };
  const unsigned of_half = warp_reduce<16>(larger(rank(value), split ? 0 : rank(partner)), larger);
  const unsigned of_other = shuffle_xor(of_half, 16), top = larger(of_half, split ? of_other : 0);
  const float extreme = bits_as<float>(top >> 1 | top << 31);
  // In four bits the extreme becomes -8, the level that has no opposite.
  const uint16_t scale = saturated(narrow ? extreme / -8 : fabsf(extreme) / 127);
  const float level = from_half(scale) != 0 ? rintf(value / from_half(scale)) : 0;
  if (index % kCacheGroupSize == 0) *block.scale(index) = scale;
  if (!narrow) {
    *block.codes(index) = static_cast<int8_t>(fminf(fmaxf(level, -127), 127));
    return;
  }
  const int code = static_cast<int>(fminf(fmaxf(level, -8), 7)) + 8;
  const int upper = shuffle_xor(code, split ? 16 : 8);
  if (nibble_shift(index) == 0) *block.codes(index) = static_cast<int8_t>(code | upper << 4);
}

// The Walsh-Hadamard transform of the groups that a warp's pairs lie in, as for store_converted().
inline __device__ __noinline__ float2 hadamard(float2 pair, RopePairs pairs) {
  const bool split = pairs == RopePairs::kSplit;
  if (!split) pair = {pair.x + pair.y, pair.x - pair.y};
  for (int step = 1; step < (split ? kWarp : kWarp / 2); step *= 2) {
    const float sign = (lane_id() & step) != 0 ? -1 : 1;
    pair = {fmaf(sign, pair.x, shuffle_xor(pair.x, step)),
            fmaf(sign, pair.y, shuffle_xor(pair.y, step))};
  }
  return {pair.x * kHadamardGain, pair.y * kHadamardGain};
}

// gain * (cos, sin). Out of line, as the code for exact sines is long.
inline __device__ __noinline__ float2 scaled_cos_sin(float angle, float gain) {
  float sine, cosine;
  sincosf(angle, &sine, &cosine);
  return {gain * cosine, gain * sine};
}

// Applies a HeadTransform to one token's heads. It may be constructed before await_inputs(). A
// decoded token lies in no image, which saves registers.
template <int kSize, bool kDecoded = false>
class HeadRotor {
 public:
  static constexpr int kValues = kSize / kWarp;
  struct Head {
    float at[kValues];
  };

  GPU_INLINE HeadRotor(const Rotation& rotation, const BatchView& batch, int token)
      : transform_(rotation.transform),
        projected_(rotation.qkv.row(token)),
        given_(rotation.qkv.cols / kSize),
        heads_(batch.shape.heads),
        kv_heads_(batch.shape.kv_heads),
        place_(batch.rows[token]) {
    const int rotated = (kSize - transform_.unrotated) / 2;  // Later pairs are not rotated.
    const bool split = transform_.pairs == RopePairs::kSplit;
    float angles[kValues / 2];
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      const int pair = i * kWarp + lane_id();
      const bool rotates = pair < rotated;
      columns_[2 * i] = pair + (!split ? pair : rotates ? 0 : rotated);
      columns_[2 * i + 1] = pair + (!split ? pair + 1 : rotates ? rotated : kSize / 2);
      const int position =
          kDecoded ? place_.rope.time : batch.rows[token].rope.of_pair(pair, transform_.sections);
      angles[i] = rotates ? position * transform_.frequencies[pair] : 0;
    }
    q_weight_ = weight_of(transform_.q_norm);
    k_weight_ = weight_of(transform_.k_norm);
    v_weight_ = weight_of(transform_.v_norm);
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i)
      cos_sin_[i] = i * kWarp + lane_id() < rotated
                        ? scaled_cos_sin(angles[i], transform_.rope_gain)
                        : float2{1, 0};
  }

  // One past the last head that needs any work.
  GPU_INLINE int end(const KvLayer& cache) const {
    return heads_ + (given_ == heads_ ? 0 : cache.values == cache.keys ? 1 : 2) * kv_heads_;
  }

  GPU_INLINE Head read(int head) const {
    const int start = (head < given_ ? head : head - kv_heads_) * kSize;
    Head x;
#pragma unroll
    for (int i = 0; i < kValues; ++i) x.at[i] = projected_[start + columns_[i]];
    if (transform_.bias != nullptr) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) x.at[i] += transform_.bias[start + columns_[i]];
    }
    return x;
  }

  // A query's values go to query_at(column), and the others to the cache.
  template <class QueryAt>
  GPU_INLINE void finish(int head, Head x, const KvLayer& cache, QueryAt query_at) const {
    const bool is_query = head < heads_, is_value = head >= heads_ + kv_heads_;
    if (is_query)
      normalise(x, transform_.q_norm, q_weight_);
    else if (is_value)
      normalise(x, transform_.v_norm, v_weight_);
    else
      normalise(x, transform_.k_norm, k_weight_);
    if (!is_value) apply_rope(x);
    if (!is_value && spreads_keys(cache)) spread(x);
    if (is_query) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) store(query_at(columns_[i]), saturated(x.at[i]));
    } else {
      keep(x, {cache,
               is_value,
               {0, kv_heads_, kSize},
               place_.page,
               head - heads_ - (is_value ? kv_heads_ : 0)});
    }
  }

 private:
  GPU_INLINE Head weight_of(const Norm& norm) const {
    Head x;
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      x.at[i] = norm.weight != nullptr ? norm.weight[columns_[i]] : 1;
    return x;
  }

  GPU_INLINE static void normalise(Head& x, Norm norm, const Head& weight) {
    if (norm.weight == nullptr) return;
    float squares = 0;
#pragma unroll
    for (const float value : x.at) squares = fmaf(value, value, squares);
    const float gain = rsqrtf(warp_reduce(squares, Sum{}) / kSize + norm.eps);
#pragma unroll
    for (int i = 0; i < kValues; ++i) x.at[i] = x.at[i] * gain * weight.at[i];
  }

  GPU_INLINE void apply_rope(Head& x) const {
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float a = x.at[i], b = x.at[i + 1];
      x.at[i] = fmaf(a, cos_sin_[i / 2].x, -b * cos_sin_[i / 2].y);
      x.at[i + 1] = fmaf(a, cos_sin_[i / 2].y, b * cos_sin_[i / 2].x);
    }
  }

  GPU_INLINE void spread(Head& x) const {
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float2 pair = hadamard({x.at[i], x.at[i + 1]}, transform_.pairs);
      x.at[i] = pair.x, x.at[i + 1] = pair.y;
    }
  }

  GPU_INLINE void keep(const Head& x, CacheBlock block) const {
    const int row = place_.position % kPageTokens * kSize;
    if (block.type != TensorType::F16) {
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        store_converted(block, row + columns_[i], x.at[i], x.at[i ^ 1], transform_.pairs);
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) *block.halves(row + columns_[i]) = saturated(x.at[i]);
    }
  }

  const HeadTransform transform_;
  const float* const projected_;
  const int given_, heads_, kv_heads_;
  const RowPlace place_;
  int columns_[kValues];
  float2 cos_sin_[kValues / 2];
  Head q_weight_, k_weight_, v_weight_;
};

}  // namespace tessera::gpu
