// The instruction sets that SIMD kernels are compiled for. Include this before Highway's headers.
#pragma once

#define HWY_DISABLED_TARGETS                                                                 \
  (~(HWY_AVX3_DL | HWY_AVX2 | HWY_SSE2 | HWY_NEON_BF16 | HWY_NEON_WITHOUT_AES | HWY_EMU128 | \
     HWY_SCALAR))
