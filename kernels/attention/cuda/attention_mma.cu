#include "kernels/arch/cuda/mma.cuh"
#include "kernels/attention/gpu/attention_tiled.cuh"
#include "kernels/device/cuda/kernels.h"

namespace tessera::gpu {

void attend_wide_mma(Queue& queue, const Attention& a) { attend_tiled<Mma, false>(queue, a); }
void attend_splits_mma(Queue& queue, const Attention& a) { attend_tiled<Mma, true>(queue, a); }

void attend_selected_mma(Queue& queue, const Attention& a) {
  attend_selected_tiled<Mma, false>(queue, a);
}
void attend_selected_splits_mma(Queue& queue, const Attention& a) {
  attend_selected_tiled<Mma, true>(queue, a);
}

}  // namespace tessera::gpu
