// The arithmetic of hyper-connections' gates, for the CPU and for GPUs.
#pragma once

#include <cmath>

#include "kernels/device/host_device.h"
#include "kernels/hyper_connections/ops.h"

namespace tessera {

// The RMSNorm factor that converts the projection of a token's streams to that of the normalised
// streams.
TESSERA_HOST_DEVICE inline float stream_gain(const Mixer& mixer, float squares, int width) {
  return 1 / sqrtf(squares / static_cast<float>(kStreams * width) + mixer.norm_eps);
}

// One gate's logit, as a function of its projection.
struct GateLogit {
  float scale, base;

  TESSERA_HOST_DEVICE GateLogit(const Mixer& mixer, int gate)
      : scale(mixer.scale[gate < kMatrixGates ? gate / kStreams : 2]), base(mixer.base[gate]) {}
  TESSERA_HOST_DEVICE float operator()(float projected) const {
    return fmaf(scale, projected, base);
  }
};

TESSERA_HOST_DEVICE inline float pre_gate(const Mixer& mixer, float logit) {
  return 1 / (1 + expf(-logit)) + mixer.eps;
}

TESSERA_HOST_DEVICE inline float post_gate(float logit) { return 2 / (1 + expf(-logit)); }

// The logit of an n-gram layer's gate. Zero stays zero, and NaN stays NaN.
TESSERA_HOST_DEVICE inline float signed_root(float g) {
  return fabsf(g) > 0 ? copysignf(sqrtf(fmaxf(fabsf(g), 1e-6F)), g) : g;
}

// The stream-mixing matrix C, by Sinkhorn iteration from its logits. Every index is a constant once
// the loops are unrolled, so it stays in registers.
struct StreamMatrix {
  float at[kStreams * kStreams];

  TESSERA_HOST_DEVICE void sinkhorn(const Mixer& mixer) {
    for (int s = 0; s < kStreams; ++s) {
      float* row = at + s * kStreams;
      const float most = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
      for (int t = 0; t < kStreams; ++t) row[t] = expf(row[t] - most);
    }
    divide_by_sums<kStreams, 1>(0);
    for (float& value : at) value += mixer.eps;
    divide_by_sums<1, kStreams>(mixer.eps);
    for (int i = 1; i < mixer.iterations; ++i) {
      divide_by_sums<kStreams, 1>(mixer.eps);
      divide_by_sums<1, kStreams>(mixer.eps);
    }
  }

 private:
  // Lines start kApart apart, and have their entries kAlong apart.
  template <int kApart, int kAlong>
  TESSERA_HOST_DEVICE void divide_by_sums(float eps) {
    for (int first = 0; first < kStreams * kApart; first += kApart) {
      const auto entry = [&](int i) -> float& { return at[first + i * kAlong]; };
      const float gain = reciprocal((entry(0) + entry(1)) + (entry(2) + entry(3)) + eps);
      for (int i = 0; i < kStreams; ++i) entry(i) *= gain;
    }
  }

  // A decode step waits for 40 of these in a row, and a GPU's exact division is a subroutine.
  TESSERA_HOST_DEVICE static float reciprocal(float x) {
#if defined(__CUDA_ARCH__)
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#elif defined(__HIP_DEVICE_COMPILE__)
    return __builtin_amdgcn_rcpf(x);
#else
    return 1 / x;
#endif
  }
};

}  // namespace tessera
