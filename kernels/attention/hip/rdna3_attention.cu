#include "kernels/arch/hip/wmma.cuh"
#include "kernels/attention/gpu/attention_tiled.cuh"
#include "kernels/device/hip/kernels.h"

namespace tessera::gpu {

KernelSet with_rdna3_attention(KernelSet set) {
  set.attend_prefill = attend_tiled<Rdna3, false>;
  set.attend_splits = attend_tiled<Rdna3, true>;
  set.attend_selected = attend_selected_tiled<Rdna3, false>;
  set.attend_selected_splits = attend_selected_tiled<Rdna3, true>;
  return set;
}

}  // namespace tessera::gpu
