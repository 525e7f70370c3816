// Split-KV attention on mma.sync, with a deeper ring than an RTX card has room for.
#include "kernels/arch/cuda/mma.cuh"
#include "kernels/attention/gpu/attention_tiled.cuh"
#include "kernels/device/cuda/kernels.h"

namespace tessera::gpu {
namespace {

// Hopper's memory needs more bytes in flight.
struct HopperMma : Mma {
  static constexpr int kKeyBuffers = 4;
  static constexpr int kAttentionBytes = 113 << 10;
};

}  // namespace

void attend_splits_hopper_mma(Stream& stream, const Attention& a) {
  attend_tiled<HopperMma, true>(stream, a);
}

void attend_selected_splits_hopper_mma(Stream& stream, const Attention& a) {
  attend_selected_tiled<HopperMma, true>(stream, a);
}

}  // namespace tessera::gpu
