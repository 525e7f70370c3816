#include "kernels/gpu/matrix.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "kernels/blocks.h"

namespace tessera::gpu {
namespace {

constexpr size_t kStagingBytes = size_t{64} << 20;

// Uploads `even`, alternating with `odd` if there is one, and repacks it piece by piece.
void fill(Device& device, Queue& queue, const HostMatrix& even, const HostMatrix* odd,
          const Segment& segment, int first_strip) {
  const size_t row_bytes = even.row_bytes();
  const int sources = odd != nullptr ? 2 : 1;
  const int fitting = static_cast<int>(kStagingBytes / row_bytes) / kTileRows * kTileRows;
  const int piece = std::min(even.rows, std::max(fitting, kTileRows));
  const Buffer staging = device.allocate(sources * row_bytes * piece);
  auto* staged = static_cast<uint8_t*>(staging.get());
  uint8_t* staged_odd = odd != nullptr ? staged + row_bytes * piece : nullptr;

  for (int row = 0; row < even.rows; row += piece) {
    const int count = std::min(piece, even.rows - row);
    device.upload(staged, even.data + row * row_bytes, count * row_bytes);
    if (odd != nullptr) device.upload(staged_odd, odd->data + row * row_bytes, count * row_bytes);
    repack(queue, {even.type, staged, staged_odd, row_bytes, sources * count, even.cols}, segment,
           first_strip + sources * row / kTileRows);
  }
  device.synchronize();
}

}  // namespace

std::unique_ptr<GpuMatrix> GpuMatrix::stacked(Device& device, Queue& queue,
                                              std::span<const HostMatrix> parts) {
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
    int strip = 0;
    for (const HostMatrix& part : parts.first(count)) {
      fill(device, queue, part, nullptr, matrix->segments_.back(), strip);
      strip += part.rows / kTileRows;
    }
    parts = parts.subspan(count);
  }
  return matrix;
}

std::unique_ptr<GpuMatrix> GpuMatrix::gated(Device& device, Queue& queue, const HostMatrix& gate,
                                            const HostMatrix& up, Activation activation) {
  auto matrix = std::make_unique<GpuMatrix>(gate.rows, gate.cols);
  matrix->activation_ = activation;
  if (gate.type == up.type) {
    matrix->kind_ = Kind::kInterleaved;
    matrix->add_segment(device, gate.type, 2 * gate.rows);
    fill(device, queue, gate, &up, matrix->segments_.back(), 0);
  } else {
    matrix->kind_ = Kind::kGateThenUp;
    for (const HostMatrix& part : {gate, up}) {
      matrix->add_segment(device, part.type, part.rows);
      fill(device, queue, part, nullptr, matrix->segments_.back(), 0);
    }
  }
  matrix->measure_gain(device, queue);
  return matrix;
}

std::unique_ptr<GpuMatrix> GpuMatrix::diagonal(Device& device, Queue& queue, const HostMatrix& rows,
                                               int blocks) {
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
    fill(device, queue, part, nullptr, segment, 0);
  }
  return matrix;
}

size_t GpuMatrix::bytes() const {
  size_t total = 0;
  for (const Segment& segment : segments_)
    total += static_cast<size_t>(segment.strips()) * segment.strip_bytes;
  return total;
}

void GpuMatrix::add_segment(Device& device, TensorType type, int rows) {
  require_weights({type, rows, cols()});
  if (cols() % 8 != 0)
    throw std::runtime_error(
        fmt::format("a GPU needs matrix widths that are multiples of 8, not {}", cols()));
  Segment segment{.rows = rows, .col_tiles = ceil_div(cols(), kTileCols)};
  segment.layout = layout_for(type);
  segment.strip_bytes = strip_bytes(segment.layout, segment.col_tiles);
  if (!segments_.empty()) segment.first_row = segments_.back().first_row + segments_.back().rows;
  if (levels_of(type).has_table) {
    std::memcpy(segment.table, levels_of(type).table, sizeof(segment.table));
    for (uint32_t& levels : segment.table) levels ^= 0x80808080;
  }
  const size_t size = static_cast<size_t>(segment.strips()) * segment.strip_bytes;
  segment.data = static_cast<uint8_t*>(storage_.emplace_back(device.allocate(size)).get());
  device.zero(segment.data, size);
  segments_.push_back(segment);
}

void GpuMatrix::measure_gain(Device& device, Queue& queue) {
  std::vector<float> lengths(size_t{2} * rows());
  const Buffer on_device = device.allocate(lengths.size() * sizeof(float));
  for (const Segment& segment : segments_)
    row_lengths(queue, segment, static_cast<float*>(on_device.get()) + segment.first_row);
  device.download(lengths.data(), on_device.get(), lengths.size() * sizeof(float));
  device.synchronize();

  float largest = 0x1p-20F;
  for (size_t i = 0; i < lengths.size() / 2; ++i)
    largest = std::max(largest, kind_ == Kind::kInterleaved ? lengths[2 * i] * lengths[2 * i + 1]
                                                            : lengths[i] * lengths[rows() + i]);
  gain_ = std::exp2(std::ceil(std::log2(largest)));
}

}  // namespace tessera::gpu
