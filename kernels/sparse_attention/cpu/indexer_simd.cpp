// The indexer's scores, with a vector of heads against one value of a key.
#include "kernels/arch/cpu/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/sparse_attention/cpu/indexer_simd.cpp"
#include <hwy/foreach_target.h>  // Includes this file again for each target.

#include <utility>

#include "kernels/arch/cpu/vectors-inl.h"
#include "kernels/sparse_attention/cpu/compressor.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

template <size_t kKeys>
void score_some(const IndexQuery& query, const uint16_t* const* keys, float* scores) {
  constexpr size_t kVectors = 2;
  float values[kKeys][kIndexHeadSize];
  Floats totals[kKeys];
  for (size_t key = 0; key < kKeys; ++key) {
    totals[key] = hn::Zero(kF32);
    for (size_t i = 0; i < kIndexHeadSize; i += kLanes)
      hn::StoreU(load_as_floats<TensorType::F16>(keys[key] + i), kF32, &values[key][i]);
  }
  for (size_t head = 0; std::cmp_less(head, query.heads); head += kVectors * kLanes) {
    Floats dots[kKeys][kVectors];
    for_each_sum(dots, [](size_t, size_t, Floats& dot) HWY_ATTR { dot = hn::Zero(kF32); });
    const auto column = [&](size_t i, size_t v) HWY_ATTR {
      return hn::LoadU(kF32, &query.columns[i][head + v * kLanes]);
    };
    accumulate(values[0], kIndexHeadSize, 1, column, kIndexHeadSize, dots);
    for_each_sum(dots, [&](size_t key, size_t v, Floats dot) HWY_ATTR {
      totals[key] = hn::MulAdd(hn::LoadU(kF32, &query.weights[head + v * kLanes]),
                               hn::ZeroIfNegative(dot), totals[key]);
    });
  }
  for (size_t key = 0; key < kKeys; ++key) scores[key] = hn::ReduceSum(kF32, totals[key]);
}

void score_keys(const IndexQuery& query, std::span<const uint16_t* const> keys, float* scores) {
  in_blocks<4, 1>(keys.size(), [&]<size_t kKeys>(size_t first) HWY_ATTR {
    score_some<kKeys>(query, &keys[first], scores + first);
  });
}

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {

HWY_EXPORT(score_keys);

void score_keys_simd(const IndexQuery& query, std::span<const uint16_t* const> keys,
                     float* scores) {
  HWY_DYNAMIC_DISPATCH(score_keys)(query, keys, scores);
}

}  // namespace tessera::cpu
#endif
