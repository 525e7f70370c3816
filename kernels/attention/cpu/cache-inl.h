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

template <TensorType kType>
struct HalfReader {
  const uint16_t* halves;

  HWY_INLINE Floats operator()(size_t index) const { return load_as_floats<kType>(halves + index); }
};

template <TensorType kType>
struct CodeReader {
  const int8_t* codes;
  const float* scales;

  HWY_INLINE Floats operator()(size_t index) const {
    const hn::RebindToSigned<decltype(kF32)> ints;
    const auto bytes =
        hn::LoadU(hn::Rebind<int8_t, decltype(kF32)>(), codes + value_offset(kType, index));
    auto levels = hn::PromoteTo(ints, bytes);
    if constexpr (kType == TensorType::Q4_0) {
      levels = hn::ShiftRightSame(levels, static_cast<int>(nibble_shift(index)));
      levels = hn::Sub(hn::And(levels, hn::Set(ints, 15)), hn::Set(ints, 8));
    }
    return hn::Mul(hn::ConvertTo(kF32, levels), hn::Set(kF32, scales[index / kGroupSize]));
  }
};

constexpr size_t reader_floats(size_t head_size) { return kPageTokens * head_size / kGroupSize; }

// Calls visit(reader), which is valid for `count` values and starts at the block's value `first`.
// `scratch` holds reader_floats() floats.
template <class Visit>
HWY_INLINE void with_reader(CacheBlock block, size_t first, size_t count, float* scratch,
                            const Visit& visit) {
  using enum TensorType;
  if (block.type() == F16) return visit(HalfReader<F16>{block.halves(first)});
  if (block.type() == BF16) return visit(HalfReader<BF16>{block.halves(first)});
  for (size_t i = 0; i < (first + count) / kGroupSize; i += kLanes)
    hn::StoreU(load_as_floats<F16>(block.scale(0) + i), kF32, scratch + i);
  const float* scales = scratch + first / kGroupSize;
  if (block.type() == Q8_0) return visit(CodeReader<Q8_0>{block.codes(first), scales});
  visit(CodeReader<Q4_0>{block.codes(first), scales});
}

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
