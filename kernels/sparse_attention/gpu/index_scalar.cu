// The indexer's scores without matrix units. A block has one token's heads in shared memory, and
// each of its threads one key at a time.
#include <algorithm>

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/sparse_attention/gpu/compressor.h"
#include "kernels/sparse_attention/pooling.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxKeyBlocks = 64;

using HalfHead = Words<kIndexHeadSize / 2>;

__global__ void __launch_bounds__(kThreads) index_scalar_kernel(Scoring s) {
  __shared__ float2 queries[kMaxIndexHeads][kIndexHeadSize / 2];
  __shared__ float weights[kMaxIndexHeads];
  begin_kernel();
  const size_t token = s.out.first_row + blockIdx.x;
  const RowPlace place = s.batch.rows[token];
  const int keys = s.out.keys_at(place.position);
  if (keys <= s.out.top || blockIdx.y * kThreads >= keys) return;
  if (threadIdx.x < kIndexHeadSize / 2)
    for (int head = 0; head < s.weights.cols; ++head)
      queries[head][threadIdx.x] = unpack_halves(
          load<uint32_t>(s.queries.row(token) + head * kIndexHeadSize + 2 * threadIdx.x));
  static_assert(kMaxIndexHeads <= kThreads);
  if (const int head = threadIdx.x; head < s.weights.cols)
    weights[head] = s.weights.data != nullptr ? s.weights.row(token)[head] : 1;
  __syncthreads();

  const CompressedRows rows(s.cache, s.out.ratio, kIndexHeadSize,
                            s.batch.pages + s.batch.spans[place.span].page_table);
  for (int row = blockIdx.y * kThreads + threadIdx.x; row < keys; row += gridDim.y * kThreads) {
    const auto key = load<HalfHead>(rows[row]);
    float score = 0;
#pragma unroll 1
    for (int head = 0; head < s.weights.cols; ++head) {
      float dot = 0;
#pragma unroll
      for (int i = 0; i < kIndexHeadSize / 2; ++i) {
        const float2 pair = unpack_halves(key.at[i]);
        dot = fmaf(pair.y, queries[head][i].y, fmaf(pair.x, queries[head][i].x, dot));
      }
      score = fmaf(weights[head], fmaxf(dot, 0), score);
    }
    s.out.of(token)[row] = score;
  }
}

}  // namespace

void score_scalar(Stream& stream, const Scoring& s) {
  stream.note("index/scalar");
  const dim3 blocks(s.out.rows(), std::min(s.out.stride / kThreads, kMaxKeyBlocks));
  stream.launch(index_scalar_kernel, {blocks, kThreads}, s);
}

}  // namespace tessera::gpu
