// GELU's two forms, as constants that every back end shares.
#pragma once

#include <array>

#include "kernels/device/host_device.h"

namespace tessera::gelu {

// The tanh form is x * sigmoid(kSlope * x * (1 + kCubic * x^2)).
inline constexpr float kSlope = 1.595769122F;  // 2 sqrt(2 / pi)
inline constexpr float kCubic = 0.044715F;

// The exact form is max(x, 0) - |x| * 2^p(|x|), to within 5e-7, where p has these coefficients from
// the highest power down. It is a minimax fit to the log of the normal distribution's tail.
TESSERA_HOST_DEVICE constexpr std::array<float, 6> log2_tail() {
  return {-0.000478830974F, 0.00712682074F, -0.0519444086F,
          -0.459848821F,    -1.15086365F,   -1.00002444F};
}

}  // namespace tessera::gelu
