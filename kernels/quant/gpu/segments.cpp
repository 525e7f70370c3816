#include "kernels/quant/gpu/segments.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "kernels/quant/blocks.h"

namespace tessera::gpu {
namespace {

// A byte for each code: with three bits its level plus 128, and with four its level's magnitude.
// Four-bit floats have, in place of their negative levels, the high bytes of the others as f16.
void set_table(Segment& segment, const Levels& levels) {
  constexpr int kPositive = 8;
  const bool floats = segment.layout == Layout::kFp4 || segment.layout == Layout::kMxfp4;
  std::array<uint8_t, sizeof(segment.table)> bytes{};
  for (int code = 0; code < 1 << levels.bits; ++code) {
    const int magnitude = std::abs(level(levels, code));
    if (levels.bits < 4)
      bytes[code] = level(levels, code) + 128;
    else if (floats && code >= kPositive)
      bytes[code] = float_to_f16(static_cast<float>(magnitude)) >> 8;
    else
      bytes[code] = magnitude;
  }
  std::memcpy(segment.table, bytes.data(), bytes.size());
}

}  // namespace

Segment new_segment(Device& device, const HostMatrix& shape, int experts, Buffer& storage) {
  require_weights(shape);
  if (shape.cols % 8 != 0)
    throw std::runtime_error(
        fmt::format("a GPU needs matrix widths that are multiples of 8, not {}", shape.cols));
  Segment segment{.rows = shape.rows, .col_tiles = ceil_div(shape.cols, kTileCols)};
  segment.layout = layout_for(shape.type);
  segment.type = shape.type;
  measure(segment);
  if (const Levels levels = levels_of(shape.type); levels.has_table) set_table(segment, levels);
  const size_t size = experts * segment.bytes();
  storage = device.allocate(size);
  segment.data = static_cast<uint8_t*>(storage.get());
  device.zero(segment.data, size);
  return segment;
}

void fill(Device& device, Stream& stream, std::span<const HostMatrix> evens,
          std::span<const HostMatrix> odds, Segment& segment, int first_strip) {
  constexpr size_t kStagingBytes = size_t{64} << 20;
  const HostMatrix& shape = evens.front();
  const size_t row_bytes = shape.row_bytes();
  const int sources = odds.empty() ? 1 : 2;
  const int fitting = static_cast<int>(kStagingBytes / row_bytes) / kTileRows * kTileRows;
  const int piece = std::min(shape.rows, std::max(fitting, kTileRows));
  constexpr size_t kRowsOffset = 256;  // After the bounds, and as aligned as an allocation.
  const Buffer staging = device.allocate(kRowsOffset + sources * row_bytes * piece);
  auto* device_bounds = static_cast<WeightBounds*>(staging.get());
  device.zero(device_bounds, sizeof(WeightBounds));
  uint8_t* staged = static_cast<uint8_t*>(staging.get()) + kRowsOffset;
  uint8_t* staged_odd = odds.empty() ? nullptr : staged + row_bytes * piece;

  for (size_t expert = 0; expert < evens.size(); ++expert, first_strip += segment.strips()) {
    for (int row = 0; row < shape.rows; row += piece) {
      const int count = std::min(piece, shape.rows - row);
      device.upload(staged, evens[expert].data + row * row_bytes, count * row_bytes);
      if (!odds.empty())
        device.upload(staged_odd, odds[expert].data + row * row_bytes, count * row_bytes);
      repack(stream, {shape.type, staged, staged_odd, row_bytes, sources * count, shape.cols},
             segment, first_strip + sources * row / kTileRows, device_bounds);
    }
  }
  WeightBounds bounds;
  device.download(&bounds, device_bounds, sizeof(bounds));
  device.synchronize();
  require_f16_range(shape, odds.empty() ? std::max(bounds.even, bounds.odd) : bounds.even);
  if (!odds.empty()) require_f16_range(shape, bounds.odd);
  segment.largest_weight = std::max({segment.largest_weight, bounds.even, bounds.odd});
  segment.boost.cover(bounds.scale);
}

float gain_of(Device& device, Stream& stream, std::span<const Segment> segments, int experts) {
  const int rows = experts * segments.front().panels() * kPanelRows;  // Of each segment.
  std::vector<float> l2_norms(segments.size() * rows);
  const Buffer on_device = device.allocate(l2_norms.size() * sizeof(float));
  for (size_t i = 0; i < segments.size(); ++i) {
    Segment all = segments[i];
    all.rows = rows;
    row_l2_norms(stream, all, static_cast<float*>(on_device.get()) + i * rows);
  }
  device.download(l2_norms.data(), on_device.get(), l2_norms.size() * sizeof(float));
  device.synchronize();

  float largest = 0x1p-20F;
  for (size_t i = 0; i < l2_norms.size() / 2; ++i)
    largest = std::max(largest, segments.size() == 1 ? l2_norms[2 * i] * l2_norms[2 * i + 1]
                                                     : l2_norms[i] * l2_norms[rows + i]);
  return std::exp2(std::ceil(std::log2(largest)));
}

}  // namespace tessera::gpu
