// The speculative ops on the CPU.
#include <algorithm>
#include <span>

#include "kernels/device/cpu/cpu_device.h"
#include "kernels/speculative/kept_hidden.h"

namespace tessera::cpu {
namespace {

std::span<const float> whole_row(Tensor x, int row) { return {row_of(x, row), row_of(x, row + 1)}; }

const QueryTile& place_of(const Batch& batch, int row) {
  return static_cast<const CpuBatch&>(batch).rows()[row];
}

}  // namespace

template <>
void execute(CpuDevice& /*device*/, const PlaceDraftsOp& op) {
  for (const Guess& guess : std::span(op.guesses, op.count))
    for (int i = 0; i < guess.count; ++i) place_draft(guess, i);
}

template <>
void execute(CpuDevice& device, const KeepHiddenOp& op) {
  device.for_rows(op.x, [&](int row, int /*thread*/) {
    const QueryTile& place = place_of(op.batch, op.rows != nullptr ? op.rows[row] : row);
    const int position = place.position + op.shift;
    const PlacedSpan& span = *place.span;
    if (position < 0) return;
    const auto keep = [&](int slot) {
      device.kernels().normalise(whole_row(op.x, row), op.norm,
                                 kept_hidden(op.state, slot, position, op.x.cols));
    };
    if (stays_hidden(position, span.position + span.tokens)) keep(span.state);
    for (const StateCheckpoint checkpoint : span.checkpoints)
      if (checkpoint.position == position + 1) keep(checkpoint.state_slot);
  });
}

template <>
void execute(CpuDevice& device, const MtpInputOp& op) {
  const int width = op.embedding.cols;
  const int streams = op.out.rows / op.embedding.rows;
  device.for_rows(op.out, [&](int index, int /*thread*/) {
    const int row = index / streams, first = index % streams * width;
    const int position = place_of(op.batch, row).position;
    const PlacedSpan& span = *place_of(op.batch, row).span;
    const KernelSet& kernels = device.kernels();
    float* hidden = row_of(op.out, index) + width;
    kernels.normalise(whole_row(op.embedding, row), op.embedding_norm, row_of(op.out, index));
    if (position > span.position)
      kernels.normalise(whole_row(op.x, row - 1).subspan(first, width), op.norm, hidden);
    else if (position > 0)
      std::copy_n(kept_hidden(op.state, span.state, position - 1, streams * width) + first, width,
                  hidden);
    else
      std::fill_n(hidden, width, 0.0F);
    kernels.normalise({hidden, hidden + width}, from_column(op.hidden_norm, first), hidden);
  });
}

template <>
void execute(CpuDevice& device, const CopyColumnsOp& op) {
  device.for_rows(op.out, [&](int row, int /*thread*/) {
    device.kernels().normalise({op.x.row(row), op.x.row(row) + op.x.cols}, op.norm,
                               row_of(op.out, row) + op.first);
  });
}

}  // namespace tessera::cpu
