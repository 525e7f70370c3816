// An encoder's heads on their way into paged attention, and out of it.
//
// Shapes    qkv [rows, 3, heads, size], with a size that is a multiple of 8.
// Work      A block for each row, and a thread for each 8 columns of a padded head.
// Roofline  Each value is read and written once, as f16.
#include <stdexcept>

#include "kernels/attention/gpu/rope.cuh"
#include "kernels/encoder/gpu/encoder.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 192;  // Three parts of 64 chunks.
constexpr int kChunk = 8;

struct Heads {
  HalfRows qkv, queries;
  Norm q_norm, k_norm, v_norm;
  GridRope rope;
  KvLayer cache;
  const RowPlace* rows;
  int heads, size;
};

// One of a row's heads, times the row's scale and after its norm.
struct Head {
  const uint16_t* values;
  const float* weight;
  float gain;

  GPU_INLINE float weighted(int col, float value) const {
    return value * gain * (weight != nullptr ? weight[col] : 1);
  }
};

// A column's pair, the other column in it, and the sign of that one's term.
struct Partner {
  int pair, col;
  float sign;

  GPU_INLINE static Partner of(int col, int size, bool within_halves) {
    const int apart = within_halves ? size / 4 : size / 2;
    const int later = within_halves && col >= size / 2 ? 1 : 0;
    const int own = col - later * (size / 2);
    if (own < apart) return {later * apart + own, col + apart, -1};
    return {later * apart + own - apart, col - apart, 1};
  }
};

template <int kPadded>
__global__ void __launch_bounds__(kThreads) pad_kernel(Heads p) {
  constexpr int kChunks = kPadded / kChunk;
  __shared__ float2 cos_sin[kPadded / 2];
  begin_kernel();
  const int row = blockIdx.x, quarter = p.size / 4;
  const bool rotates = p.rope.coordinates != nullptr;
  if (rotates) {
    if (const int pair = threadIdx.x; pair < 2 * quarter)
      cos_sin[pair] = scaled_cos_sin(
          p.rope.coordinates[2 * row + pair / quarter] * p.rope.frequencies[pair % quarter], 1);
    __syncthreads();
  }
  const int page = p.rows[row].page, slot = p.rows[row].position % kPageTokens;
  const float row_scale = p.qkv.row_scales[row];
  const int first = threadIdx.x % kChunks * kChunk;
  const bool inside = first < p.size;
  for (int start = 0; start < 3 * p.heads; start += kThreads / kChunks) {
    // Spare threads repeat the last head, so that whole warps take part in its norm.
    const int index = min(start + static_cast<int>(threadIdx.x) / kChunks, 3 * p.heads - 1);
    const int part = (index >= p.heads) + (index >= 2 * p.heads), own = index - part * p.heads;
    const Norm norm = part == 0 ? p.q_norm : part == 1 ? p.k_norm : p.v_norm;
    Head head{p.qkv.row(row) + index * p.size, norm.weight, row_scale};
    auto words = inside ? load<Words<4>>(head.values + first) : Words<4>{};
    float x[kChunk], squares = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      x[i] = from_half(words.at[i / 2] >> (i % 2 * 16));
      squares = fmaf(x[i], x[i], squares);
    }
    squares = warp_reduce<kChunks>(squares, Sum{}) * row_scale * row_scale;
    if (norm.weight != nullptr) head.gain *= rsqrtf(squares / p.size + norm.eps);
    if (inside) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = head.weighted(first + i, x[i]);
    }
    if (inside && rotates && part < 2) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const Partner other = Partner::of(first + i, p.size, p.rope.within_halves);
        const float value = head.weighted(other.col, from_half(head.values[other.col]));
        x[i] = fmaf(x[i], cos_sin[other.pair].x, other.sign * value * cos_sin[other.pair].y);
      }
    }
#pragma unroll
    for (int i = 0; i < kChunk; i += 2)
      words.at[i / 2] = pack_halves(limited(x[i], 65504), limited(x[i + 1], 65504));
    const CacheBlock block({p.cache.keys, p.cache.values}, part == 2, {0, p.heads, kPadded}, page,
                           own);
    store((part == 0 ? p.queries.row(row) + own * kPadded : block.halves(slot * kPadded)) + first,
          words);
  }
}

__global__ void trim_kernel(HalfRows padded, HalfRows out, int heads, int size) {
  begin_kernel();
  const uint16_t* row = padded.row(blockIdx.x);
  for (int col = kChunk * threadIdx.x; col < out.stride; col += kChunk * kThreads)
    store(out.row(blockIdx.x) + col,
          col < heads * size
              ? load<Words<4>>(row + col / size * padded_head_size(size) + col % size)
              : Words<4>{});
  if (threadIdx.x == 0) out.row_scales[blockIdx.x] = padded.row_scales[blockIdx.x];
}

}  // namespace

void pad_heads(Stream& stream, const EncoderAttentionOp& op, const BatchView& batch) {
  const int heads = batch.shape.heads, size = op.out.cols / heads, padded = batch.shape.size;
  if (size % kChunk != 0 || needs_conversion(op.cache))
    throw std::runtime_error(
        "on a GPU, an encoder needs a head size that is a multiple of 8, and an F16 cache");
  stream.launch(padded == 64    ? pad_kernel<64>
                : padded == 128 ? pad_kernel<128>
                                : pad_kernel<256>,
                {dim3(op.qkv.rows), kThreads},
                Heads{HalfRows::of(op.qkv), HalfRows::of(op.queries), op.q_norm, op.k_norm,
                      op.v_norm, op.rope, op.cache, batch.rows, heads, size});
}

void trim_heads(Stream& stream, const EncoderAttentionOp& op, const BatchView& batch) {
  stream.launch(trim_kernel, {dim3(op.out.rows), kThreads}, HalfRows::of(op.results),
                HalfRows::of(op.out), batch.shape.heads, op.out.cols / batch.shape.heads);
}

}  // namespace tessera::gpu
