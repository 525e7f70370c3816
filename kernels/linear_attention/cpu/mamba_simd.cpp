// Mamba-2's scan, with vectors along the rows of S. Four rows share each load of B and C.
#include "kernels/arch/cpu/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/linear_attention/cpu/mamba_simd.cpp"
#include <hwy/foreach_target.h>  // Includes this file again for each target.

#include "kernels/arch/cpu/vectors-inl.h"
#include "kernels/linear_attention/cpu/mamba_scan.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

void scan_mamba(float* memory, const MambaToken& token, float* results) {
  constexpr size_t kRows = 4;
  const Floats decay = hn::Set(kF32, token.decay);
  for (size_t first = 0; first < token.x.size(); first += kRows) {
    Floats x[kRows];
    Floats sums[kRows];
    TESSERA_UNROLL for (size_t row = 0; row < kRows; ++row) {
      x[row] = hn::Set(kF32, token.step * token.x[first + row]);
      sums[row] = hn::Zero(kF32);
    }
    for (size_t i = 0; i < kMambaStateSize; i += kLanes) {
      const Floats b = hn::LoadU(kF32, token.b + i), c = hn::LoadU(kF32, token.c + i);
      TESSERA_UNROLL for (size_t row = 0; row < kRows; ++row) {
        float* entries = memory + (first + row) * kMambaStateSize + i;
        const Floats updated = hn::MulAdd(x[row], b, hn::Mul(decay, hn::LoadU(kF32, entries)));
        hn::StoreU(updated, kF32, entries);
        sums[row] = hn::MulAdd(updated, c, sums[row]);
      }
    }
    TESSERA_UNROLL for (size_t row = 0; row < kRows; ++row) {
      results[first + row] = hn::ReduceSum(kF32, sums[row]);
    }
  }
}

MambaScan mamba_scan() { return scan_mamba; }

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {

HWY_EXPORT(mamba_scan);

MambaScan simd_mamba_scan() { return HWY_DYNAMIC_DISPATCH(mamba_scan)(); }

}  // namespace tessera::cpu
#endif
