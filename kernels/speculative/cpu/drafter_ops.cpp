// DFlash2's convolution, and the ops on a drafter's logits, on the CPU.
#include <algorithm>
#include <functional>
#include <span>

#include "kernels/device/cpu/cpu_device.h"

namespace tessera::cpu {

template <>
void execute(CpuDevice& device, const BlockConvolutionOp& op) {
  const int width = op.x.cols;
  const int groups = op.deltas.cols / op.taps;
  device.scratch().reserve(device.context().pool.threads(), width);
  device.for_rows(op.out, [&](int row, int thread) {
    const int taps = std::min(op.taps, row - own(op.batch).rows()[row].span->row + 1);
    float* normed = device.scratch().of(thread);
    float* out = row_of(op.out, row);
    if (op.write == Write::kStore) std::fill_n(out, width, 0.0F);
    for (int tap = 0; tap < taps; ++tap) {
      device.kernels().normalise({row_of(op.x, row - tap), row_of(op.x, row - tap + 1)}, op.norm,
                                 normed);
      const float* base = op.base + ptrdiff_t{tap} * width;
      const float* deltas = op.deltas.row(row) + ptrdiff_t{tap} * groups;
      for (int col = 0; col < width; ++col)
        out[col] += (base[col] + deltas[col / (width / groups)]) * normed[col];
    }
  });
}

template <>
void execute(CpuDevice& /*device*/, const MultiplyOp& op) {
  std::transform(op.x.data, row_of(op.x, op.x.rows), op.factors, op.x.data, std::multiplies());
}

template <>
void execute(CpuDevice& device, const KeepTopLogitsOp& op) {
  device.scratch().reserve(device.context().pool.threads(), op.count);
  device.for_rows(op.logits, [&](int row, int thread) {
    const std::span logits(row_of(op.logits, row), op.logits.cols);
    const std::span top(device.scratch().of(thread), op.count);
    std::partial_sort_copy(logits.begin(), logits.end(), top.begin(), top.end(), std::greater());
    auto ties = std::ranges::count(top, top.back());
    for (float& logit : logits)
      if (logit < top.back() || (logit == top.back() && ties-- <= 0)) logit = kNeverDrafted;
  });
}

template <>
void execute(CpuDevice& device, const MapVocabularyOp& op) {
  device.for_rows(op.out, [&](int row, int /*thread*/) {
    const float* own_logits = row_of(op.x, row);
    std::transform(op.columns, op.columns + op.out.cols, row_of(op.out, row),
                   [&](int32_t column) { return column < 0 ? kNeverDrafted : own_logits[column]; });
  });
}

}  // namespace tessera::cpu
