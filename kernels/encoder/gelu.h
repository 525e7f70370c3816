// GELU's two forms, as constants that every back end shares.
#pragma once

namespace tessera::gelu {

// The tanh form is x * sigmoid(kSlope * x * (1 + kCubic * x^2)).
inline constexpr float kSlope = 1.595769122F;  // 2 sqrt(2 / pi)
inline constexpr float kCubic = 0.044715F;

// The normal distribution's tail beyond |x| is exp(-x^2 / 2) * (kTail1 t + ... + kTail5 t^5), with
// t = 1 / (1 + kTailRate * |x|), to within 1e-7: Abramowitz and Stegun's formula 7.1.26, halved.
inline constexpr float kTailRate = 0.2316419F;
inline constexpr float kTail1 = 0.127414796F, kTail2 = -0.142248368F, kTail3 = 0.710706871F,
                       kTail4 = -0.726576014F, kTail5 = 0.530702715F;

}  // namespace tessera::gelu
