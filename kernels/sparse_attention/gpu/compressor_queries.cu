// A step's RoPE table, and the queries of DeepSeek-V4's attention and indexer.
//
// Work      A warp takes 512 columns of a token, in four loads of 128: one head of attention, or
//           four of the indexer. Either way, the upper 16 lanes hold the columns that get RoPE.
// Roofline  Bound by memory: 4 bytes in and 2 out for each value. 64 + 64 heads are 246 KB, or
//           0.073 us a token at 3.35 TB/s.
#include "kernels/sparse_attention/gpu/compressor.h"
#include "kernels/sparse_attention/gpu/rope_pair.cuh"

namespace tessera::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kLoadCols = 4 * kWarp;
constexpr int kLoads = kLatentHeadSize / kLoadCols;
static_assert(kIndexHeadSize == kLoadCols && kRopeColumns == 2 * kWarp);

__global__ void rope_table_kernel(const float* frequencies, const RowPlace* places, Tensor out) {
  begin_kernel();
  const size_t row = blockIdx.x * kWarps + warp_id();
  if (row < out.rows)
    store(out.data + row * kRopeColumns + 2 * lane_id(),
          cos_sin_at(places[row].position, frequencies[lane_id()]));
}

template <bool kIndexer>
GPU_INLINE void rotate(Slice x, size_t row, int first, float eps, const float* cos_sin,
                       const HalfRows& out) {
  const int col = first + 4 * lane_id();
  const auto inside = [&](int i) { return !kIndexer || first + i * kLoadCols < x.cols; };
  float4 values[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i)
    values[i] = load<float4>(x.data + row * x.stride + col + (inside(i) ? i * kLoadCols : 0));
  const int rope_col = 4 * lane_id() - (kLoadCols - kRopeColumns);
  const float4 rotation =
      rope_col >= 0 ? load<float4>(cos_sin + row * kRopeColumns + rope_col) : float4{1, 0, 1, 0};
  float gain = 1;
  if (!kIndexer) {
    float squares = 0;
#pragma unroll
    for (const float4 v : values) squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    gain = rsqrtf(warp_reduce(squares, Sum{}) / kLatentHeadSize + eps);
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    float2 low{values[i].x * gain, values[i].y * gain};
    float2 high{values[i].z * gain, values[i].w * gain};
    if (kIndexer || i == kLoads - 1) {
      low = rotated(low, {rotation.x, rotation.y});
      high = rotated(high, {rotation.z, rotation.w});
    }
    if (inside(i))
      store(out.row(row) + col + i * kLoadCols, uint2{pack_saturated(low), pack_saturated(high)});
  }
  if (col == 0) out.row_scales[row] = 1;
}

__global__ void __launch_bounds__(kWarps* kWarp)
    queries_kernel(QueryInputs in, HalfRows queries, HalfRows index_queries, int row_blocks) {
  const int row = blockIdx.x / row_blocks;
  const int first = (blockIdx.x % row_blocks * kWarps + warp_id()) * kLatentHeadSize;
  begin_kernel();
  if (first < in.heads.cols)
    rotate<false>(in.heads, row, first, in.eps, in.cos_sin, queries);
  else if (first - in.heads.cols < in.index_heads.cols)
    rotate<true>(in.index_heads, row, first - in.heads.cols, 0, in.cos_sin, index_queries);
}

}  // namespace

void fill_rope_table(Stream& stream, const float* frequencies, const BatchView& batch,
                     Tensor cos_sin) {
  stream.launch(rope_table_kernel, {dim3(ceil_div(cos_sin.rows, kWarps)), kWarps * kWarp},
                frequencies, batch.rows, cos_sin);
}

void rotate_queries(Stream& stream, const QueryInputs& in) {
  const int row_blocks = ceil_div(in.heads.cols + in.index_heads.cols, kWarps * kLatentHeadSize);
  stream.launch(queries_kernel, {dim3(in.heads.rows * row_blocks), kWarps * kWarp}, in,
                HalfRows::of(in.queries), HalfRows::of(in.index_queries), row_blocks);
}

}  // namespace tessera::gpu
