#include "kernels/quant/gpu/matrix.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "kernels/quant/gpu/segments.h"
#include "kernels/quant/half.h"

namespace tessera::gpu {

void Boost::cover(float scale) {
  constexpr int kSubnormalBits = 24, kLargestExponent = 15;
  largest_scale = std::max({largest_scale, scale, 0x1p-24F});
  const int bits = std::clamp(kLargestExponent - 1 - std::ilogb(largest_scale), 0, kSubnormalBits);
  const auto power = [](int exponent) { return float_to_f16(std::ldexp(1.0F, exponent)); };
  first = power(bits / 2);
  second = power(bits - bits / 2);
  offset = power(bits - kSubnormalBits);
  unit = std::ldexp(1.0F, kSubnormalBits - bits);
}

void require_f16_range(const HostMatrix& matrix, float bound) {
  constexpr float kMaxF16 = 65504;
  // Underflow moves a weight by at most 2^-25, or in MXFP4 by 12 times that. Beside weights of this
  // size, that is within the rounding of BF16 and of MXFP4.
  constexpr float kMinBound = 0x1p-16F;
  // Zeros, in effect. MXFP4 has no scale of zero, and gives a block of zeros its least.
  constexpr float kNegligible = 0x1p-64F;
  using enum TensorType;
  const bool can_underflow = matrix.type == MXFP4 || matrix.type == BF16 || matrix.type == F32;
  const bool too_small = can_underflow && bound > kNegligible && bound < kMinBound;
  if (too_small || bound > kMaxF16)
    throw std::runtime_error(
        fmt::format("a GPU holds weights in f16's range, and those of a {} x {} {} matrix, up to "
                    "{:.3g}, are too "
                    "{} for it; use another file of this model, or --device cpu",
                    matrix.rows, matrix.cols, traits_of(matrix.type).name, bound,
                    too_small ? "small" : "large"));
}

std::unique_ptr<GpuMatrix> GpuMatrix::stacked(Device& device, Stream& stream,
                                              std::span<const HostMatrix> parts) {
  const bool precise = parts.front().precise;
  int total = 0;
  for (const HostMatrix& part : parts) total += part.rows;
  auto matrix = std::make_unique<GpuMatrix>(total, parts.front().cols);

  // Neighbours of one type share a segment, provided that they meet between strips.
  while (!parts.empty()) {
    size_t count = 1;
    int rows = parts[0].rows;
    while (count < parts.size() && parts[count].type == parts[0].type && rows % kTileRows == 0)
      rows += parts[count++].rows;
    matrix->add_segment(device, parts[0].type, rows);
    matrix->segments_.back().precise = precise;
    int strip = 0;
    for (const HostMatrix& part : parts.first(count)) {
      fill(device, stream, {&part, 1}, {}, matrix->segments_.back(), strip);
      strip += part.rows / kTileRows;
    }
    parts = parts.subspan(count);
  }
  return matrix;
}

std::unique_ptr<GpuMatrix> GpuMatrix::gated(Device& device, Stream& stream, const HostMatrix& gate,
                                            const HostMatrix& up, Activation activation) {
  auto matrix = std::make_unique<GpuMatrix>(gate.rows, gate.cols);
  matrix->activation_ = activation;
  if (gate.type == up.type) {
    matrix->kind_ = Kind::kInterleaved;
    matrix->add_segment(device, gate.type, 2 * gate.rows);
    fill(device, stream, {&gate, 1}, {&up, 1}, matrix->segments_.back(), 0);
  } else {
    matrix->kind_ = Kind::kGateThenUp;
    for (const HostMatrix& part : {gate, up}) {
      matrix->add_segment(device, part.type, part.rows);
      fill(device, stream, {&part, 1}, {}, matrix->segments_.back(), 0);
    }
  }
  matrix->measure_gain(device, stream);
  return matrix;
}

std::unique_ptr<GpuMatrix> GpuMatrix::diagonal(Device& device, Stream& stream,
                                               const HostMatrix& rows, int blocks) {
  // No kernel then takes more tiles at once than are left of a block.
  constexpr int kSlabCols = 4 * kTileCols;
  if (rows.cols % kSlabCols != 0)
    throw std::runtime_error(
        fmt::format("a GPU needs diagonal blocks whose widths are multiples of {}, not {}",
                    kSlabCols, rows.cols));
  auto matrix = std::make_unique<GpuMatrix>(rows.rows, rows.cols);
  matrix->kind_ = Kind::kDiagonal;
  std::vector<HostMatrix> parts = equal_runs(rows, blocks);
  if (parts.front().rows % kPanelRows == 0) parts = {rows};
  for (const HostMatrix& part : parts) {
    matrix->add_segment(device, part.type, part.rows);
    Segment& segment = matrix->segments_.back();
    segment.blocks = blocks / static_cast<int>(parts.size());
    segment.first_tile = segment.first_row / part.rows * segment.col_tiles;
    fill(device, stream, {&part, 1}, {}, segment, 0);
  }
  return matrix;
}

size_t GpuMatrix::bytes() const {
  size_t total = 0;
  for (const Segment& segment : segments_) total += segment.bytes();
  return total;
}

void GpuMatrix::relocate(uint8_t* to) {
  storage_.clear();
  for (Segment& segment : segments_) segment.data = std::exchange(to, to + segment.bytes());
}

void GpuMatrix::add_segment(Device& device, TensorType type, int rows) {
  Segment segment = new_segment(device, {type, rows, cols()}, 1, storage_.emplace_back());
  if (!segments_.empty()) segment.first_row = segments_.back().first_row + segments_.back().rows;
  segments_.push_back(segment);
}

void GpuMatrix::measure_gain(Device& device, Stream& stream) {
  gain_ = gain_of(device, stream, segments_, 1);
}

}  // namespace tessera::gpu
