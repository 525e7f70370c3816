// The small kernels around a GEMM: quantising its input and finishing its sums.
#include <algorithm>

#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/norm/gpu/rowwise.h"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 128;

__global__ void gate_then_up_kernel(HalfRows x, Tensor both, Output out) {
  begin_kernel();
  const int token = blockIdx.x;
  const int width = both.cols / 2;
  const float* gate = both.data + static_cast<size_t>(token) * both.cols;
  const float row_scale = x.row_scales[token];
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col < out.gated.stride)
    out.gated.row(token)[col] =
        col < width
            ? gated_value({gate[col] / row_scale, gate[width + col] / row_scale}, row_scale, out)
            : 0;
  if (col == 0) out.gated.row_scales[token] = gated_scale(row_scale, out.gain);
}

// One thread for each step of 16 values.
__global__ void quantise_kernel(HalfRows x, ByteRows out) {
  begin_kernel();
  const int token = blockIdx.x;
  const int step = blockIdx.y * kThreads + threadIdx.x;
  const bool inside = step * kStepCols < x.stride;
  const auto pairs = inside ? load<Words<8>>(x.row(token) + step * kStepCols) : Words<8>{};
  float values[kStepCols];
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kStepCols; i += 2) {
    const float2 pair = unpack_halves(pairs.at[i / 2]);
    values[i] = pair.x;
    values[i + 1] = pair.y;
    largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
  }
  largest = warp_reduce<2>(largest, Max{});

  const float per_scale = largest > 0 ? 127 / largest : 0;
  Words<4> quads{};
  float sum = 0;
  float poison = 0;  // NaN if a value is not finite, which no integer could carry on.
#pragma unroll
  for (int i = 0; i < kStepCols; ++i) {
    const float value = values[quad_column(i / 4, i % 4)];
    const float level = rintf(value * per_scale);
    quads.at[i / 4] |= (static_cast<int>(level) & 0xffU) << (i % 4 * 8);
    sum += level;
    poison += value * 0;
  }
  const float scale = largest / 127 + poison;
  if (step < out.means_stride())
    out.means[token * out.means_stride() + step] = to_half(scale * sum / kStepCols);
  if (!inside) return;
  store(out.values + static_cast<size_t>(token) * out.stride + step * kStepCols, quads);
  if (step % 2 == 0) out.scales[(step / kTileSteps * out.rows + token) * 2 + step / 2 % 2] = scale;
}

// One thread for each 8 values. A tile's L1 norm ends up below `limit`, by a power of two.
__global__ void scale_tiles_kernel(HalfRows x, ByteRows out, float limit) {
  begin_kernel();
  const int token = blockIdx.x;
  const int col = 8 * (blockIdx.y * kThreads + threadIdx.x);
  const bool inside = col < x.stride;
  auto pairs = inside ? load<Words<4>>(x.row(token) + col) : Words<4>{};
  float l1_norm = 0x1p-30F;
#pragma unroll
  for (const uint32_t pair : pairs.at)
    l1_norm += fabsf(unpack_halves(pair).x) + fabsf(unpack_halves(pair).y);
  l1_norm = warp_reduce<kTileCols / 8>(l1_norm, Sum{});
  const float scale = 2 * bits_as<float>(bits_as<uint32_t>(l1_norm / limit) & 0x7f800000);
  const float inverse = 1 / scale;
#pragma unroll
  for (uint32_t& pair : pairs.at)
    pair = pack_halves(unpack_halves(pair).x * inverse, unpack_halves(pair).y * inverse);
  if (!inside) return;
  store(out.values + 2 * (static_cast<size_t>(token) * out.stride + col), pairs);
  if (col % kTileCols == 0) out.scales[(col / kTileCols * out.rows + token) * 2] = scale;
}

Grid over(int tokens, int items) { return {dim3(tokens, ceil_div(items, kThreads)), kThreads}; }

}  // namespace

void normalise_source(Stream& stream, const Gemm& gemm) {
  if (gemm.source.x.data != nullptr) normalise(stream, gemm.source, gemm.x);
}

void finish_gate_then_up(Stream& stream, const HalfRows& x, Tensor both, const Output& out) {
  stream.launch(gate_then_up_kernel, over(x.rows, out.gated.stride), x, both, out);
}

ByteRows quantise(Stream& stream, const HalfRows& x) {
  ByteRows out{.values = static_cast<int8_t*>(stream.scratch), .rows = x.rows, .stride = x.stride};
  const size_t rows = x.rows;
  out.means = reinterpret_cast<uint16_t*>(out.values + rows * x.stride);
  out.scales = reinterpret_cast<float*>(out.means + rows * out.means_stride());
  stream.launch(quantise_kernel, over(x.rows, out.means_stride()), x, out);
  return out;
}

ByteRows scale_for_half_sums(Stream& stream, const HalfRows& x, const Segment& segment) {
  ByteRows out{.values = static_cast<int8_t*>(stream.scratch), .rows = x.rows, .stride = x.stride};
  out.scales = reinterpret_cast<float*>(out.values + size_t{2} * x.rows * x.stride);
  const float limit = 0x1p15F / std::max(segment.largest_weight / segment.boost.unit, 1.0F);
  stream.launch(scale_tiles_kernel, over(x.rows, x.stride / 8), x, out, limit);
  return out;
}

}  // namespace tessera::gpu
