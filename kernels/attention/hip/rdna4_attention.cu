#include "kernels/arch/hip/wmma.cuh"
#include "kernels/attention/gpu/attention_tiled.cuh"
#include "kernels/device/hip/kernels.h"

namespace tessera::gpu {

KernelSet with_rdna4_attention(KernelSet set) {
  set.attend_prefill = attend_tiled<Rdna4, false>;
  set.attend_splits = attend_tiled<Rdna4, true>;
  set.attend_selected = attend_selected_tiled<Rdna4, false>;
  set.attend_selected_splits = attend_selected_tiled<Rdna4, true>;
  return set;
}

}  // namespace tessera::gpu
