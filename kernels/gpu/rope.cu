// Bias, head norms, RoPE and the cache write, in one pass over q, k and v.
//
// Work      A warp takes a head of one token at a time, and lane l its pairs l, l + 32 and so on.
//           A lane's angles serve all the heads that its warp takes.
// Roofline  Bound by memory: 4 bytes in and 2 out for each value.
#include <stdexcept>

#include "kernels/gpu/attention.h"
#include "kernels/gpu/intrinsics.cuh"
#include "kernels/gpu/rowwise.h"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 4;
constexpr float kHalfMax = 65504;

// Unlike fminf, a comparison lets NaN through.
GPU_INLINE uint16_t saturated(float x) {
  return to_half(fabsf(x) > kHalfMax ? copysignf(kHalfMax, x) : x);
}

// A group of 32 is one value of every lane or, with adjacent pairs, a pair of 16 lanes.
__device__ __noinline__ void store_quantised(CacheBlock block, int index, float value,
                                             float partner, RopePairs pairs) {
  const bool split = pairs == RopePairs::kSplit;
  // As integers, magnitudes keep their order and NaN is the largest.
  const auto magnitude = [](float x) { return bits_as<int>(fabsf(x)); };
  const auto larger = [](int a, int b) { return max(a, b); };
  const int of_half =
      warp_reduce<16>(max(magnitude(value), split ? 0 : magnitude(partner)), larger);
  const int of_other = shuffle_xor(of_half, 16);
  const uint16_t scale = saturated(bits_as<float>(max(of_half, split ? of_other : 0)) / 127);
  const float level = scale != 0 ? rintf(value / from_half(scale)) : 0;
  *block.codes(index) = static_cast<int8_t>(fminf(fmaxf(level, -127), 127));
  if (index % 32 == 0) *block.scale(index) = scale;
}

template <int kSize, int kHeads>
__global__ void __launch_bounds__(kWarps* kWarp)
    rope_kernel(Slice qkv, HeadTransform transform, BatchView batch, KvLayer cache,
                HalfRows queries) {
  constexpr int kValues = kSize / kWarp;
  const int heads = batch.shape.heads, kv_heads = batch.shape.kv_heads;
  const int token = blockIdx.x;
  const int given = qkv.cols / kSize;
  const int all = given == heads ? heads : heads + (cache.values == cache.keys ? 1 : 2) * kv_heads;
  const int first_head = (blockIdx.y * kWarps + warp_id()) * kHeads;
  const auto norm_of = [&](int head) {
    return head < heads              ? transform.q_norm
           : head < heads + kv_heads ? transform.k_norm
                                     : transform.v_norm;
  };
  const int turned = (kSize - transform.unrotated) / 2;  // The other pairs only share a lane.
  const auto column = [&](int value) {
    const int pair = value / 2 * kWarp + lane_id();
    if (transform.pairs == RopePairs::kAdjacent) return 2 * pair + value % 2;
    if (pair < turned) return pair + value % 2 * turned;
    return pair + (value % 2 == 0 ? turned : kSize / 2);
  };

  start_next_kernel();
  const RowPlace place = batch.rows[token];
  float sines[kValues / 2], cosines[kValues / 2], weights[kHeads][kValues];
#pragma unroll
  for (int n = 0; n < kHeads; ++n) {
    const float* weight = norm_of(first_head + n).weight;
#pragma unroll
    for (int i = 0; i < kValues; ++i) weights[n][i] = weight != nullptr ? weight[column(i)] : 1;
  }
#pragma unroll
  for (int i = 0; i < kValues / 2; ++i) {
    const int pair = i * kWarp + lane_id();
    sincosf(pair < turned ? place.position * transform.frequencies[pair] : 0, &sines[i],
            &cosines[i]);
    const float gain = pair < turned ? transform.rope_gain : 1;
    sines[i] *= gain;
    cosines[i] *= gain;
  }
  await_inputs();

  float values[kHeads][kValues];
#pragma unroll
  for (int n = 0; n < kHeads; ++n) {
    const int head = min(first_head + n, all - 1);
    const int start = (head < given ? head : head - kv_heads) * kSize;
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      values[n][i] = qkv.row(token)[start + column(i)] +
                     (transform.bias != nullptr ? transform.bias[start + column(i)] : 0);
  }
  if (first_head == 0 && lane_id() == 0) queries.units[token] = 1;

#pragma unroll
  for (int n = 0; n < kHeads; ++n) {
    const int head = first_head + n;
    if (head >= all) break;
    float(&v)[kValues] = values[n];
    const bool is_query = head < heads;
    const bool is_value = head >= heads + kv_heads;
    float gain = 1;
    if (const Norm norm = norm_of(head); norm.weight != nullptr) {
      float squares = 0;
#pragma unroll
      for (const float x : v) squares += x * x;
      gain *= rsqrtf(warp_reduce(squares, Sum{}) / kSize + norm.eps);
    }
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float a = v[i] * gain * weights[n][i];
      const float b = v[i + 1] * gain * weights[n][i + 1];
      v[i] = is_value ? a : a * cosines[i / 2] - b * sines[i / 2];
      v[i + 1] = is_value ? b : a * sines[i / 2] + b * cosines[i / 2];
    }
    uint16_t* target = queries.row(token) + head * kSize;
    if (!is_query) {
      const CacheBlock block(cache, is_value, batch.shape, place.page,
                             head - heads - (is_value ? kv_heads : 0));
      const int row = place.position % kPageTokens * kSize;
      target = block.halves(row);
      if (block.quantised) {
#pragma unroll
        for (int i = 0; i < kValues; ++i)
          store_quantised(block, row + column(i), v[i], v[i ^ 1], transform.pairs);
        continue;
      }
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) target[column(i)] = saturated(v[i]);
  }
}

}  // namespace

void rotate_and_cache(Queue& queue, Slice qkv, const HeadTransform& transform,
                      const BatchView& batch, KvLayer cache, const HalfRows& queries) {
  if (is_quantised(cache) && transform.unrotated % (2 * kWarp) != 0)
    throw std::runtime_error("on a GPU, a q8_0 cache needs RoPE on a multiple of 64 columns");
  const int heads = batch.shape.heads + 2 * batch.shape.kv_heads;
  with_head_size(batch.shape.size, [&](auto size) {
    // Few tokens need the shortest path; many need loads in flight, and fewer sines.
    constexpr int kMany = size() <= 128 ? 6 : size() == 256 ? 3 : 2;
    const bool few = qkv.rows <= 64;
    queue.launch(few ? rope_kernel<size(), 1> : rope_kernel<size(), kMany>,
                 {dim3(qkv.rows, ceil_div(heads, kWarps * (few ? 1 : kMany))), kWarps * kWarp}, qkv,
                 transform, batch, cache, queries);
  });
}

}  // namespace tessera::gpu
