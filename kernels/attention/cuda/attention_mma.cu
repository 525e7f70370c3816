#include "kernels/arch/cuda/mma.cuh"
#include "kernels/attention/gpu/attention_tiled.cuh"
#include "kernels/device/cuda/kernels.h"

namespace tessera::gpu {

void attend_prefill_mma(Stream& stream, const Attention& a) { attend_tiled<Mma, false>(stream, a); }
void attend_splits_mma(Stream& stream, const Attention& a) { attend_tiled<Mma, true>(stream, a); }

void attend_selected_mma(Stream& stream, const Attention& a) {
  attend_selected_tiled<Mma, false>(stream, a);
}
void attend_selected_splits_mma(Stream& stream, const Attention& a) {
  attend_selected_tiled<Mma, true>(stream, a);
}

}  // namespace tessera::gpu
