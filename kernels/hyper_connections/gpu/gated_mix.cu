// The portable kernels of a gated hyper-connection mix, around its two GEMMs.
//
// Work      The join has a block for each token, and a thread for the same four columns of every
//           stream. Those stay in registers until the norms are known.
// Numerics  The streams are f32. n is rounded to f16 once, for both the GEMM and the mean.
// Roofline  The join reads and writes 4 f32 streams, reads the branch and writes n: 44 bytes for
//           each column, or 37 ns a token at a width of 2,560 and 3 TB/s.
#include <algorithm>

#include "kernels/hyper_connections/gpu/gated_mix.cuh"

namespace tessera::gpu {
namespace {

constexpr int kJoinThreads = 640;  // The columns of a wider token are read twice.
constexpr int kThreads = 128;

GPU_INLINE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
GPU_INLINE float squares(float4 v) { return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; }

GPU_INLINE float4 weighted(const GatedMix& mix, float4 x, int hc_stream, int col) {
  return times(x, load<float4>(mix.norm.weight + hc_stream * mix.width() + col));
}

// Gives the weighted values, and adds up their squares: plain in sums[s], weighted after those.
GPU_INLINE void join_columns(const GatedMix& mix, size_t row, int col, float4 (&x)[kStreams],
                             float (&sums)[2 * kStreams]) {
  const HyperConnections& streams = mix.streams;
  const auto branch = load<float4>(streams.branch.data + row * mix.width() + col);
#pragma unroll
  for (int s = 0; s < kStreams; ++s)
    x[s] = streams.fresh ? float4{0, 0, 0, 0} : load<float4>(mix.residual(row, s) + col);
  const float4 all =
      streams.fresh ? float4{1, 1, 1, 1} : load<float4>(streams.gates.data + row * kStreams);
  const float gates[] = {all.x, all.y, all.z, all.w};
#pragma unroll
  for (int s = 0; s < kStreams; ++s) {
    x[s] = {fmaf(gates[s], branch.x, x[s].x), fmaf(gates[s], branch.y, x[s].y),
            fmaf(gates[s], branch.z, x[s].z), fmaf(gates[s], branch.w, x[s].w)};
    store(mix.residual(row, s) + col, x[s]);
    sums[s] += squares(x[s]);
  }
#pragma unroll
  for (int s = 0; s < kStreams; ++s) {
    x[s] = weighted(mix, x[s], s, col);
    sums[kStreams + s] += squares(x[s]);
  }
}

template <bool kWide>
__global__ void __launch_bounds__(kJoinThreads, kWide ? 1 : 2) gated_join_kernel(GatedMix mix) {
  const size_t row = blockIdx.x;
  const int own = 4 * threadIdx.x;
  const int stride = 4 * blockDim.x;
  begin_kernel();
  float sums[2 * kStreams] = {};
  float4 held[kStreams] = {};
#pragma unroll 1
  for (int col = own + stride; kWide && col < mix.width(); col += stride)
    join_columns(mix, row, col, held, sums);
  if (own < mix.width()) join_columns(mix, row, own, held, sums);
  block_totals(sums);

  float l2_squared = 0;
#pragma unroll
  for (int s = 0; s < kStreams; ++s) {
    sums[s] = rsqrtf(__fdividef(sums[s], mix.width()) + mix.norm.eps);
    l2_squared += sums[s] * sums[s] * sums[kStreams + s];
  }
  const float row_scale = row_scale_for(sqrtf(l2_squared));
  uint16_t* normed = mix.normed.row(row);
  const auto write = [&](int s, int col, float4 v) {
    const float scale = __fdividef(sums[s], row_scale);
    store(normed + s * mix.width() + col,
          uint2{pack_halves(v.x * scale, v.y * scale), pack_halves(v.z * scale, v.w * scale)});
  };
#pragma unroll
  for (int s = 0; s < kStreams; ++s)
    if (own < mix.width()) write(s, own, held[s]);
#pragma unroll 1
  for (int col = own + stride; kWide && col < mix.width(); col += stride) {
#pragma unroll
    for (int s = 0; s < kStreams; ++s)
      write(s, col, weighted(mix, load<float4>(mix.residual(row, s) + col), s, col));
  }
  if (const int col = kStreams * mix.width() + own; col < mix.normed.stride)
    store(normed + col, uint2{0, 0});
  if (threadIdx.x != 0) return;
  mix.normed.row_scales[row] = row_scale;
  mix.out.row_scales[row] = row_scale * GatedMix::kOutScale;
}

// A block for each token.
__global__ void __launch_bounds__(kThreads) activate_low_kernel(GatedMix mix) {
  const size_t row = blockIdx.x;
  const float* low = mix.low.data + row * mix.low.cols;
  begin_kernel();
  const auto value = [&](int col) { return col < mix.rank ? low_activation(low[col]) : 0; };
  float total[] = {0};
#pragma unroll 4
  for (int col = threadIdx.x; col < mix.rank; col += kThreads) total[0] += value(col) * value(col);
  block_totals(total);
  const float row_scale = row_scale_for(sqrtf(total[0]));
#pragma unroll 4
  for (int col = threadIdx.x; col < mix.low_act.stride; col += kThreads)
    mix.low_act.row(row)[col] = to_half(__fdividef(value(col), row_scale));
  if (threadIdx.x == 0) mix.low_act.row_scales[row] = row_scale;
  if (mix.rank + threadIdx.x < mix.low.cols)
    mix.streams.gates.data[row * kStreams + threadIdx.x] =
        injection_gate(low[mix.rank + threadIdx.x]);
}

__global__ void __launch_bounds__(kThreads)
    weigh_streams_kernel(GatedMix mix, Tensor logits, int first) {
  const int row = first + blockIdx.x;
  const int col = 4 * (blockIdx.y * kThreads + threadIdx.x);
  begin_kernel();
  if (col >= mix.out.stride) return;
  float4 sum{0, 0, 0, 0};
  if (col < mix.width()) {
#pragma unroll
    for (int s = 0; s < kStreams; ++s) {
      const int index = s * mix.width() + col;
      const auto logit = load<float4>(logits.data + size_t{blockIdx.x} * logits.cols + index);
      const auto halves = load<uint2>(mix.normed.row(row) + index);
      const float2 a = unpack_halves(halves.x), b = unpack_halves(halves.y);
      sum = {fmaf(fast_sigmoid(logit.x), a.x, sum.x), fmaf(fast_sigmoid(logit.y), a.y, sum.y),
             fmaf(fast_sigmoid(logit.z), b.x, sum.z), fmaf(fast_sigmoid(logit.w), b.y, sum.w)};
    }
  }
  constexpr float kScale = GatedMix::kSumToOut;
  store(mix.out.row(row) + col, uint2{pack_halves(sum.x * kScale, sum.y * kScale),
                                      pack_halves(sum.z * kScale, sum.w * kScale)});
}

}  // namespace

void join_and_normalise(Stream& stream, const GatedMix& mix) {
  const int threads = std::min(kJoinThreads, round_up(mix.width() / 4, kWarp));
  stream.launch(mix.width() > 4 * threads ? gated_join_kernel<true> : gated_join_kernel<false>,
                {dim3(mix.rows()), threads}, mix);
}

void activate_low(Stream& stream, const GatedMix& mix) {
  stream.launch(activate_low_kernel, {dim3(mix.rows()), kThreads}, mix);
}

void weigh_streams(Stream& stream, const GatedMix& mix, Tensor logits, int first) {
  stream.note("gated_streams/portable");
  stream.launch(weigh_streams_kernel,
                {dim3(logits.rows, ceil_div(mix.out.stride, 4 * kThreads)), kThreads}, mix, logits,
                first);
}

}  // namespace tessera::gpu
