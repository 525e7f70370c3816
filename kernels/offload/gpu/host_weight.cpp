#include "kernels/offload/gpu/host_weight.h"

#include <algorithm>

#include "kernels/device/host.h"
#include "kernels/quant/packed_layout.h"

namespace tessera::gpu {

HostWeight::HostWeight(cpu::CpuDevice& cpu, size_t bytes)
    : cpu_(cpu), bytes_(bytes), memory_(cpu::allocate_dense(bytes)) {}

HostWeight::~HostWeight() {
  if (is_pinned()) static_cast<void>(GPU_API(HostUnregister)(data()));
}

// Registering keeps the huge pages, and a refusal costs nothing.
void HostWeight::try_to_pin() {
  if (GPU_API(HostRegister)(data(), bytes_, GPU_API(HostRegisterMapped)) != GPU_API(Success)) {
    static_cast<void>(GPU_API(GetLastError)());
    return;
  }
  void* mapped = nullptr;
  check(GPU_API(HostGetDevicePointer)(&mapped, data(), 0), "mapping the host's memory");
  mapped_ = static_cast<uint8_t*>(mapped);
}

void HostWeight::add_parts(std::span<const HostMatrix> matrices, std::span<const Segment> segments,
                           bool alternate) {
  const int earlier_segments = parts_.empty() ? 0 : parts_.back().segment + 1;
  auto segment = segments.begin();
  int row = 0;  // In the segment.
  for (const HostMatrix& matrix : matrices) {
    const size_t offset = std::exchange(
        listed_bytes_, listed_bytes_ + cpu::packed_bytes(matrix.type, matrix.rows, matrix.cols));
    if (alternate && &matrix != matrices.data()) {
      parts_.back().odd_offset = offset;
      continue;
    }
    const int rows = (alternate ? 2 : 1) * matrix.rows;
    const int first_strip = row / kTileRows;
    const bool last = (row += rows) == segment->rows;
    parts_.push_back({.type = matrix.type,
                      .lanes = cpu_.kernels().lanes(),
                      .row_bytes = cpu::packed_row_bytes(matrix.type, matrix.cols),
                      .offset = offset,
                      .rows = rows,
                      .cols = matrix.cols,
                      .segment = earlier_segments + static_cast<int>(segment - segments.begin()),
                      .first_strip = first_strip,
                      .strips = last ? segment->strips() - first_strip : rows / kTileRows});
    if (last) row = 0, ++segment;
  }
}

void HostWeight::make_tiles(Stream& stream, std::span<const PackedPart> parts, Blocks from,
                            BlockCount count, std::span<const Segment> to, const int32_t* targets) {
  for (const PackedPart& part : parts) repack(stream, part, from, count, to[part.segment], targets);
  stream.just_copied = true;  // A GEMM that started early would read its weights at once.
}

}  // namespace tessera::gpu
