// Reads a CacheBlock as vectors of f32, by index = slot * head size + column.
#if defined(TESSERA_CACHE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_CACHE_INL_H
#undef TESSERA_CACHE_INL_H
#else
#define TESSERA_CACHE_INL_H
#endif

#include "kernels/arch/cpu/vectors-inl.h"
#include "kernels/attention/cpu/cache_block.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

struct HalfReader {
  const uint16_t* halves;

  HWY_INLINE Floats operator()(size_t index) const {
    return load_as_floats<TensorType::F16>(halves + index);
  }
};

struct CodeReader {
  const int8_t* codes;
  const float* scales;

  HWY_INLINE Floats operator()(size_t index) const {
    const auto bytes = hn::LoadU(hn::Rebind<int8_t, decltype(kF32)>(), codes + index);
    const auto levels = hn::PromoteTo(hn::RebindToSigned<decltype(kF32)>(), bytes);
    return hn::Mul(hn::ConvertTo(kF32, levels), hn::Set(kF32, scales[index / kGroupSize]));
  }
};

constexpr size_t reader_floats(size_t head_size) { return kPageTokens * head_size / kGroupSize; }

// Calls visit(reader), which is valid for `count` values and starts at the block's value `first`.
// `scratch` holds reader_floats() floats.
template <class Visit>
HWY_INLINE void with_reader(CacheBlock block, size_t first, size_t count, float* scratch,
                            const Visit& visit) {
  if (!block.quantised()) return visit(HalfReader{block.halves(first)});
  for (size_t i = 0; i < (first + count) / kGroupSize; i += kLanes)
    hn::StoreU(load_as_floats<TensorType::F16>(block.scale(0) + i), kF32, scratch + i);
  visit(CodeReader{block.codes(first), scratch + first / kGroupSize});
}

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
