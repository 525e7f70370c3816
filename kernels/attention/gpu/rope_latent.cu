// RopeCacheLatentOp, with a block for each token's key and for each of its queries.
//
// Roofline  Bound by memory: 4 bytes in and 2 out for each value.
#include "kernels/attention/gpu/rope.cuh"
#include "kernels/attention/gpu/rope_latent.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = kLatentSize / 4;
constexpr int kPairs = kRopeColumns / 2;

struct Problem {
  Slice absorbed, heads, compressed;
  Norm norm;
  const float* frequencies;
  RopePairs pairs;
  const RowPlace* rows;
  uint16_t* cache;
  HalfRows queries;
  int head_size;  // In `heads`.
};

// The grid is (token, head). The last head is the key.
__global__ void __launch_bounds__(kThreads) rope_latent_kernel(Problem p) {
  begin_kernel();
  const int token = blockIdx.x, head = blockIdx.y, col = 4 * threadIdx.x;
  const bool is_key = blockIdx.y + 1 == gridDim.y;
  const RowPlace place = p.rows[token];
  const size_t slot = static_cast<size_t>(place.page) * kPageTokens + place.position % kPageTokens;
  uint16_t* out =
      is_key ? p.cache + slot * kLatentKeySize : p.queries.row(token) + head * kLatentKeySize;

  auto x = load<float4>(
      (is_key ? p.compressed.row(token) : p.absorbed.row(token) + head * kLatentSize) + col);
  if (is_key) {
    const float squares = block_reduce(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w, Sum{});
    const float gain = rsqrtf(squares / kLatentSize + p.norm.eps);
    const auto w = load<float4>(p.norm.weight + col);
    x = {x.x * gain * w.x, x.y * gain * w.y, x.z * gain * w.z, x.w * gain * w.w};
    if (threadIdx.x == 0) p.queries.row_scales[token] = 1;
  }
  const auto packed = [](float a, float b) { return saturated(a) | uint32_t{saturated(b)} << 16; };
  store(out + col, uint2{packed(x.x, x.y), packed(x.z, x.w)});

  const int pair = threadIdx.x;
  if (pair >= kPairs) return;
  const float* from = is_key ? p.compressed.row(token) + kLatentSize
                             : p.heads.row(token) + (head + 1) * p.head_size - kRopeColumns;
  const bool split = p.pairs == RopePairs::kSplit;
  const int first = split ? pair : 2 * pair, second = first + (split ? kPairs : 1);
  const float a = from[first], b = from[second];
  const float2 cos_sin = scaled_cos_sin(place.rope.time * p.frequencies[pair], 1);
  out[kLatentSize + first] = saturated(fmaf(a, cos_sin.x, -b * cos_sin.y));
  out[kLatentSize + second] = saturated(fmaf(a, cos_sin.y, b * cos_sin.x));
}

}  // namespace

void rotate_and_cache_latent(Stream& stream, const RopeCacheLatentOp& op, const BatchView& batch) {
  const int heads = batch.shape.heads;
  stream.launch(rope_latent_kernel, {dim3(op.queries.rows, heads + 1), kThreads},
                Problem{op.absorbed, op.heads, op.compressed, op.norm, op.frequencies, op.pairs,
                        batch.rows, static_cast<uint16_t*>(op.cache.keys), HalfRows::of(op.queries),
                        op.heads.cols / heads});
}

}  // namespace tessera::gpu
