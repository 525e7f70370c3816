#include <algorithm>
#include <utility>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/hyper_connections/gpu/gated_mix.h"
#include "kernels/hyper_connections/gpu/mix.h"

namespace tessera::gpu {
namespace {

// Where the gates' logits are written at all, it is for so many tokens at a time.
constexpr int kLogitRows = 512;

// Offsets in the room.
struct RoomLayout {
  RoomLayout(int rows, int width, int rank)
      : normed(take(HalfRows::bytes(rows, kStreams * width))),
        low(take(sizeof(float) * rows * (rank + kStreams))),
        opened(take(HalfRows::bytes(rows, rank))),
        logits(take(sizeof(float) * std::min(rows, kLogitRows) * kStreams * width)),
        merged(take(HalfRows::bytes(rows, width))) {}

  size_t take(size_t size) { return std::exchange(bytes, bytes + round_up<size_t>(size, 256)); }

  size_t bytes = 0;
  size_t normed, low, opened, logits, merged;
};

template <class T = void>
T* at(void* room, size_t offset) {
  return reinterpret_cast<T*>(static_cast<uint8_t*>(room) + offset);
}

std::span<const Segment> segments_of(const Matrix* matrix) {
  return static_cast<const GpuMatrix*>(matrix)->segments();
}

void multiply(GpuDevice& device, const HalfRows& x, std::span<const Segment> matrix, Tensor out) {
  device.multiply({x, matrix, {Output::Mode::kStore, out.data, out.cols}});
}

void weigh_in_pieces(GpuDevice& device, const GatedMix& mix, std::span<const Segment> up,
                     float* room) {
  const HalfRows& all = mix.opened;
  for (int first = 0; first < mix.rows(); first += kLogitRows) {
    const Tensor logits{room, std::min(kLogitRows, mix.rows() - first), mix.streams.values.cols};
    multiply(device, {all.units + first, all.row(first), logits.rows, all.stride}, up, logits);
    weigh_streams(device.queue(), mix, logits, first);
  }
}

}  // namespace

template <>
size_t workspace_size(const GatedHcWorkspace& query) {
  return RoomLayout(query.rows, query.width, query.rank).bytes;
}

template <>
void execute(GpuDevice& device, const GatedHcMixOp& op) {
  const auto& [streams, mixer, room, out] = op;
  const int rank = mixer.up->cols();
  const RoomLayout layout(out.rows, out.cols, rank);
  const GatedMix mix{
      .streams = streams,
      .norm = mixer.norm,
      .rank = rank,
      .normed = HalfRows::of({at(room, layout.normed), out.rows, streams.values.cols}),
      .low = {at<float>(room, layout.low), out.rows, mixer.down->rows()},
      .opened = HalfRows::of({at(room, layout.opened), out.rows, rank}),
      .out = HalfRows::of(out)};
  const auto down = segments_of(mixer.down);
  const auto up = segments_of(mixer.up);
  Queue& queue = device.queue();
  const StreamKernels* chosen = device.kernels().streams;
  const StreamKernels fast =
      chosen != nullptr && !device.is_invariant() ? *chosen : StreamKernels{};
  if (fast.gated_mix != nullptr && fast.gated_mix(queue, mix, down, up)) return;
  join_and_normalise(queue, mix);
  multiply(device, mix.normed, down, mix.low);
  open_low(queue, mix);
  if (fast.weigh != nullptr && fast.weigh(queue, mix, up)) return;
  weigh_in_pieces(device, mix, up, at<float>(room, layout.logits));
}

template <>
void execute(GpuDevice& device, const GatedHcMergeOp& op) {
  const auto& [streams, mixer, room, out] = op;
  const RoomLayout layout(out.rows, out.cols, mixer.up->cols());
  const Operand merged{at(room, layout.merged), out.rows, out.cols};
  device.run(GatedHcMixOp{streams, mixer, room, merged});
  device.run(FromActivationsOp{merged, out});
}

template <>
void execute(GpuDevice& device, const NgramOp& op) {
  const auto& [streams, layer, batch, room] = op;
  add_ngrams(device.queue(), streams, layer, own(batch), static_cast<float*>(room));
}

}  // namespace tessera::gpu
