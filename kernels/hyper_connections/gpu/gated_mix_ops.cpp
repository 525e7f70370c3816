// The gated hyper-connection and n-gram ops on a GPU: their workspace, and their choice of kernels.
#include <algorithm>
#include <utility>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/hyper_connections/gpu/gated_mix.h"
#include "kernels/hyper_connections/gpu/mix.h"

namespace tessera::gpu {
namespace {

// Where the gates' logits are written to memory at all, it is for this many tokens at a time.
constexpr int kLogitRows = 512;

// Offsets in the workspace.
struct WorkspaceLayout {
  WorkspaceLayout(int rows, int width, int rank)
      : normed(take(HalfRows::bytes(rows, kStreams * width))),
        low(take(sizeof(float) * rows * (rank + kStreams))),
        low_act(take(HalfRows::bytes(rows, rank))),
        logits(take(sizeof(float) * std::min(rows, kLogitRows) * kStreams * width)),
        merged(take(HalfRows::bytes(rows, width))) {}

  size_t take(size_t size) { return std::exchange(bytes, bytes + round_up<size_t>(size, 256)); }

  size_t bytes = 0;
  size_t normed, low, low_act, logits, merged;
};

template <class T = void>
T* at(void* workspace, size_t offset) {
  return reinterpret_cast<T*>(static_cast<uint8_t*>(workspace) + offset);
}

std::span<const Segment> segments_of(const Matrix* matrix) {
  return static_cast<const GpuMatrix*>(matrix)->segments();
}

void multiply(GpuDevice& device, const HalfRows& x, std::span<const Segment> matrix, Tensor out) {
  device.multiply({x, matrix, {Output::Mode::kStore, out.data, out.cols}});
}

void weigh_in_pieces(GpuDevice& device, const GatedMix& mix, std::span<const Segment> up,
                     float* workspace) {
  const HalfRows& all = mix.low_act;
  for (int first = 0; first < mix.rows(); first += kLogitRows) {
    const Tensor logits{workspace, std::min(kLogitRows, mix.rows() - first),
                        mix.streams.values.cols};
    multiply(device, {all.row_scales + first, all.row(first), logits.rows, all.stride}, up, logits);
    weigh_streams(device.stream(), mix, logits, first);
  }
}

}  // namespace

template <>
size_t workspace_size(const GatedHcWorkspace& query) {
  return WorkspaceLayout(query.rows, query.width, query.rank).bytes;
}

template <>
void execute(GpuDevice& device, const GatedHcMixOp& op) {
  const auto& [hc, mixer, workspace, out] = op;
  const int rank = mixer.up->cols();
  const WorkspaceLayout layout(out.rows, out.cols, rank);
  const GatedMix mix{
      .streams = hc,
      .norm = mixer.norm,
      .rank = rank,
      .normed = HalfRows::of({at(workspace, layout.normed), out.rows, hc.values.cols}),
      .low = {at<float>(workspace, layout.low), out.rows, mixer.down->rows()},
      .low_act = HalfRows::of({at(workspace, layout.low_act), out.rows, rank}),
      .out = HalfRows::of(out)};
  const auto down = segments_of(mixer.down);
  const auto up = segments_of(mixer.up);
  Stream& stream = device.stream();
  const HcKernels* chosen = device.kernels().hyper_connections;
  const HcKernels fast = chosen != nullptr ? *chosen : HcKernels{};
  if (fast.gated_mix != nullptr && fast.gated_mix(stream, mix, down, up)) return;
  join_and_normalise(stream, mix);
  multiply(device, mix.normed, down, mix.low);
  activate_low(stream, mix);
  if (fast.weigh != nullptr && fast.weigh(stream, mix, up)) return;
  weigh_in_pieces(device, mix, up, at<float>(workspace, layout.logits));
}

template <>
void execute(GpuDevice& device, const GatedHcMergeOp& op) {
  const auto& [hc, mixer, workspace, out] = op;
  const WorkspaceLayout layout(out.rows, out.cols, mixer.up->cols());
  const Activations merged{at(workspace, layout.merged), out.rows, out.cols};
  device.run(GatedHcMixOp{hc, mixer, workspace, merged});
  device.run(FromActivationsOp{merged, out});
}

template <>
void execute(GpuDevice& device, const NgramOp& op) {
  const auto& [hc, layer, batch, workspace] = op;
  add_ngrams(device.stream(), hc, layer, own(batch), static_cast<float*>(workspace));
}

}  // namespace tessera::gpu
