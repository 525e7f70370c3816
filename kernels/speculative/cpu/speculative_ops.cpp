// The speculative ops on the CPU.
#include <algorithm>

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
    const int position = place_of(op.batch, row).position;
    const PlacedSpan& span = *place_of(op.batch, row).span;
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
  device.for_rows(op.out, [&](int row, int /*thread*/) {
    const int position = place_of(op.batch, row).position;
    const PlacedSpan& span = *place_of(op.batch, row).span;
    const KernelSet& kernels = device.kernels();
    float* hidden = row_of(op.out, row) + width;
    kernels.normalise(whole_row(op.embedding, row), op.embedding_norm, row_of(op.out, row));
    if (position > span.position)
      kernels.normalise(whole_row(op.x, row - 1), op.norm, hidden);
    else if (position > 0)
      std::copy_n(kept_hidden(op.state, span.state, position - 1, width), width, hidden);
    else
      std::fill_n(hidden, width, 0.0F);
    kernels.normalise({hidden, hidden + width}, op.hidden_norm, hidden);
  });
}

}  // namespace tessera::cpu
