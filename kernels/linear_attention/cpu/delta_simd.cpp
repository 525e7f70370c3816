// The gated delta net's steps, with a vector of a head's columns.
#include "kernels/arch/cpu/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/linear_attention/cpu/delta_simd.cpp"
#include <hwy/foreach_target.h>  // Includes this file again for each target.

#include "kernels/arch/cpu/vectors-inl.h"
#include "kernels/linear_attention/cpu/delta.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {
namespace delta {

constexpr size_t kVectors = kDeltaStrip / kLanes;

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats one = hn::Set(kF32, 1);
  const Floats small = exp_or_zero(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(kF32)), small, one), hn::Add(one, small));
}

void convolve(const float* weights, const float* x, DeltaSteps::Tail& tail, float* out) {
  for (size_t col = 0; col < kDeltaHeadSize; col += kLanes) {
    Floats taps[kDeltaTaps];
    hn::LoadInterleaved4(kF32, weights + col * kDeltaTaps, taps[0], taps[1], taps[2], taps[3]);
    Floats sum = hn::Mul(taps[0], hn::LoadU(kF32, tail[0] + col));
    TESSERA_UNROLL for (int tap = 1; tap < kDeltaTaps; ++tap) {
      const Floats input = hn::LoadU(kF32, (tap < kDeltaTail ? tail[tap] : x) + col);
      sum = hn::MulAdd(taps[tap], input, sum);
      hn::StoreU(input, kF32, tail[tap - 1] + col);
    }
    hn::StoreU(hn::Mul(sum, sigmoid(sum)), kF32, out + col);
  }
}

// One pass over the strip for each token, which also recalls what the next token's key finds.
void advance_strip(float* strip, size_t col, std::span<const DeltaToken> tokens) {
  Floats recalled[1][kVectors];
  for_each_sum(recalled, [](size_t, size_t, Floats& sum) HWY_ATTR { sum = hn::Zero(kF32); });
  const auto entry = [&](size_t key, size_t v) HWY_ATTR {
    return hn::LoadU(kF32, strip + key * kDeltaStrip + v * kLanes);
  };
  accumulate(tokens[0].parts[kDeltaKey], 0, 1, entry, kDeltaHeadSize, recalled);

  for (size_t t = 0; t < tokens.size(); ++t) {
    const DeltaToken& token = tokens[t];
    const float* next_key = tokens[std::min(t + 1, tokens.size() - 1)].parts[kDeltaKey];
    const Floats decay = hn::Set(kF32, token.rates.decay);
    Floats updates[kVectors];
    Floats answers[kVectors];
    TESSERA_UNROLL for (size_t v = 0; v < kVectors; ++v) {
      const Floats value = hn::LoadU(kF32, token.parts[kDeltaValue] + col + v * kLanes);
      updates[v] =
          hn::Mul(hn::Set(kF32, token.rates.strength), hn::NegMulAdd(decay, recalled[0][v], value));
      answers[v] = recalled[0][v] = hn::Zero(kF32);
    }
    for (size_t i = 0; i < kDeltaHeadSize; ++i) {
      const Floats key = hn::Set(kF32, token.parts[kDeltaKey][i]);
      const Floats query = hn::Set(kF32, token.parts[kDeltaQuery][i]);
      const Floats next = hn::Set(kF32, next_key[i]);
      TESSERA_UNROLL for (size_t v = 0; v < kVectors; ++v) {
        const Floats updated = hn::MulAdd(key, updates[v], hn::Mul(decay, entry(i, v)));
        hn::StoreU(updated, kF32, strip + i * kDeltaStrip + v * kLanes);
        answers[v] = hn::MulAdd(query, updated, answers[v]);
        recalled[0][v] = hn::MulAdd(next, updated, recalled[0][v]);
      }
    }
    TESSERA_UNROLL for (size_t v = 0; v < kVectors; ++v)
        hn::StoreU(answers[v], kF32, token.out + col + v * kLanes);
  }
}

void advance(float* memory, std::span<const DeltaToken> tokens) {
  for (size_t col = 0; col < kDeltaHeadSize; col += kDeltaStrip)
    advance_strip(memory + col * kDeltaHeadSize, col, tokens);
}

void gate(DeltaNet::Gate gate, const float* z, float* out) {
  for (size_t col = 0; col < kDeltaHeadSize; col += kLanes) {
    const Floats x = hn::LoadU(kF32, z + col);
    const Floats factor = gate == DeltaNet::Gate::kSilu ? hn::Mul(x, sigmoid(x)) : sigmoid(x);
    hn::StoreU(hn::Mul(factor, hn::LoadU(kF32, out + col)), kF32, out + col);
  }
}

}  // namespace delta

DeltaSteps delta_steps() { return {"delta/simd", delta::convolve, delta::advance, delta::gate}; }

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {

HWY_EXPORT(delta_steps);

DeltaSteps simd_delta_steps() { return HWY_DYNAMIC_DISPATCH(delta_steps)(); }

}  // namespace tessera::cpu
#endif
