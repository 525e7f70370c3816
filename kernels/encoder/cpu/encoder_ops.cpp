// The encoders' ops on the CPU.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "kernels/device/cpu/cpu_device.h"
#include "kernels/encoder/cpu/rows.h"

namespace tessera::cpu {
namespace {

void layer_norm(std::span<const float> x, LayerNorm norm, float* out) {
  const auto size = static_cast<double>(x.size());
  const double mean = std::accumulate(x.begin(), x.end(), 0.0) / size;
  double squares = 0;
  for (const float value : x) squares += (value - mean) * (value - mean);
  const double gain = 1 / std::sqrt(squares / size + norm.eps);
  for (size_t i = 0; i < x.size(); ++i)
    out[i] = static_cast<float>((x[i] - mean) * gain * norm.weight[i] + norm.bias[i]);
}

void activate(std::span<float> x, const float* bias, Nonlinearity nonlinearity) {
  if (bias != nullptr) std::transform(x.begin(), x.end(), bias, x.begin(), std::plus());
  for (float& value : x) {
    if (nonlinearity == Nonlinearity::kGelu)
      value *= std::erfc(-value / std::numbers::sqrt2_v<float>) / 2;
    if (nonlinearity == Nonlinearity::kGeluTanh)
      value = activated({Activation::Curve::kGelu}, value, 1);
  }
}

EncoderRowKernels row_kernels(CpuDevice& device) {
  return device.uses_simd() ? simd_encoder_rows() : EncoderRowKernels{layer_norm, activate};
}

void add_to(Tensor sum, int row, const float* term) {
  std::transform(row_of(sum, row), row_of(sum, row + 1), term, row_of(sum, row), std::plus());
}

// The cosine and sine of each pair's angle.
void fill_cos_sin(const GridRope& rope, int row, int pairs, float* cos_sin) {
  for (int pair = 0; pair < pairs; ++pair) {
    const int coordinate = rope.coordinates[2 * row + 2 * pair / pairs];
    const float angle = static_cast<float>(coordinate) * rope.frequencies[pair % (pairs / 2)];
    *cos_sin++ = std::cos(angle);
    *cos_sin++ = std::sin(angle);
  }
}

void rotate(const GridRope& rope, const float* cos_sin, int pairs, float* head) {
  const int apart = rope.within_halves ? pairs / 2 : pairs;
  for (int pair = 0; pair < pairs; ++pair, cos_sin += 2) {
    const int first = pair + pair / apart * apart;
    const float a = head[first], b = head[first + apart];
    head[first] = a * cos_sin[0] - b * cos_sin[1];
    head[first + apart] = a * cos_sin[1] + b * cos_sin[0];
  }
}

// Writes a row's queries, keys and values where AttentionOp reads them.
void pad_heads(const KernelSet& kernels, const EncoderAttentionOp& op, int row, float* scratch) {
  const CpuBatch& batch = own(op.batch);
  const QueryTile& token = batch.rows()[row];
  const size_t heads = batch.shape().heads, padded = batch.shape().size;
  const size_t size = op.out.cols / heads;
  const auto pairs = static_cast<int>(size / 2);
  float* cos_sin = scratch + padded;
  const bool rotates = op.rope.coordinates != nullptr;
  if (rotates) fill_cos_sin(op.rope, row, pairs, cos_sin);
  const auto read = [&](size_t part, size_t head, Norm norm, float* out) {
    kernels.normalise({row_of(dense(op.qkv), row) + (part * heads + head) * size, size}, norm, out);
    if (rotates && part < 2) rotate(op.rope, cos_sin, pairs, out);
    std::fill(out + size, out + padded, 0.0F);
    return std::span(out, padded);
  };
  const size_t slot = token.position % kPageTokens * padded;
  for (size_t head = 0; head < heads; ++head) {
    const CachePage page =
        batch.find(op.cache, token, token.position / kPageTokens, static_cast<int>(head));
    read(0, head, op.q_norm, row_of(dense(op.queries), row) + head * padded);
    kernels.to_f16(read(1, head, op.k_norm, scratch), page.keys.halves(slot));
    kernels.to_f16(read(2, head, op.v_norm, scratch), page.values.halves(slot));
  }
}

}  // namespace

template <>
void execute(CpuDevice& device, const LayerNormOp& op) {
  const EncoderRowKernels kernels = row_kernels(device);
  const Tensor x = op.x;
  device.for_rows(x, [&](int row, int /*thread*/) {
    float* result = row_of(op.in_place ? x : dense(op.out), row);
    kernels.layer_norm({row_of(x, row), row_of(x, row + 1)}, op.norm, result);
    if (op.in_place && op.out.data != nullptr)
      std::copy_n(result, x.cols, row_of(dense(op.out), row));
    if (op.next_bias != nullptr)
      kernels.activate({row_of(x, row), row_of(x, row + 1)}, op.next_bias, Nonlinearity::kNone);
  });
}

template <>
void execute(CpuDevice& device, const BiasGemmOp& op) {
  const EncoderRowKernels kernels = row_kernels(device);
  const Tensor out = dense(op.out);
  device.run(GemmOp{op.x, op.w, out});
  device.for_rows(out, [&](int row, int /*thread*/) {
    kernels.activate({row_of(out, row), row_of(out, row + 1)}, op.bias, op.nonlinearity);
  });
}

template <>
void execute(CpuDevice& device, const EncoderAttentionOp& op) {
  const HeadShape& shape = own(op.batch).shape();
  const size_t padded = shape.size, size = op.out.cols / shape.heads;
  device.scratch().reserve(device.context().pool.threads(), 2 * padded);
  device.for_rows(dense(op.qkv), [&](int row, int thread) {
    pad_heads(device.kernels(), op, row, device.scratch().of(thread));
  });
  const Activations results = size == padded ? op.out : op.results;
  device.run(AttentionOp{op.queries, {.scale = op.scale}, op.batch, op.cache, results});
  if (size == padded) return;
  device.for_rows(dense(op.out), [&](int row, int /*thread*/) {
    for (size_t head = 0; std::cmp_less(head, shape.heads); ++head)
      std::copy_n(row_of(dense(results), row) + head * padded, size,
                  row_of(dense(op.out), row) + head * size);
  });
}

template <>
void execute(CpuDevice& device, const AddPositionsOp& op) {
  const size_t cols = op.x.cols;
  device.for_rows(op.x, [&](int row, int /*thread*/) {
    const QueryTile& token = own(op.batch).rows()[row];
    const std::span before(op.tokens + token.span->row, op.tokens + row);
    add_to(op.x, row, op.positions + token.position * cols);
    add_to(op.x, row, op.types + (std::ranges::count(before, op.separator) > 0 ? cols : 0));
  });
}

template <>
void execute(CpuDevice& device, const MeanPoolOp& op) {
  device.for_rows(op.out, [&](int index, int /*thread*/) {
    const PlacedSpan& span = own(op.batch).spans()[index];
    const std::span mean(row_of(op.out, index), op.out.cols);
    std::ranges::fill(mean, 0);
    for (int row = 0; row < span.tokens; ++row) add_to(op.out, index, row_of(op.x, span.row + row));
    for (float& value : mean) value /= static_cast<float>(span.tokens);
  });
}

template <>
void execute(CpuDevice& device, const EmbeddingBagOp& op) {
  const size_t cols = op.out.cols;
  device.for_rows(op.out, [&](int row, int /*thread*/) {
    float* sum = row_of(op.out, row);
    if (op.write == Write::kStore) std::fill_n(sum, cols, 0.0F);
    for (int term = row * op.terms; term < (row + 1) * op.terms; ++term)
      for (size_t i = 0; i < cols; ++i)
        sum[i] += op.weights[term] * op.table[op.rows[term] * cols + i];
  });
}

template <>
void execute(CpuDevice& device, const AffineOp& op) {
  device.for_rows(op.x, [&](int row, int /*thread*/) {
    for (int col = 0; col < op.x.cols; ++col)
      row_of(op.x, row)[col] = op(row_of(op.x, row)[col], col);
  });
}

template <>
void execute(CpuDevice& device, const PixelsOp& op) {
  const size_t cols = op.out.cols;
  device.for_rows(op.out, [&](int row, int /*thread*/) {
    for (size_t i = 0; i < cols; ++i)
      row_of(op.out, row)[i] =
          static_cast<float>(op.pixels[row * cols + i]) * op.scale[i] + op.bias[i];
  });
}

template <>
void execute(CpuDevice& device, const AddOp& op) {
  device.for_rows(op.sum, [&](int row, int /*thread*/) { add_to(op.sum, row, op.x.row(row)); });
}

}  // namespace tessera::cpu
