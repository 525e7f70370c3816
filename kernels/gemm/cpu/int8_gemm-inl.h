// The int8 GEMM: quantised weights times activations rounded to int8 in groups of 32.
//
// Work      One group of a panel is unpacked into eight registers and stays there while the tile's
//           tokens stream past. Within a group the sum is exact, in integers.
// Numerics  With w = gain * code - offset, a group adds gain d (codes . q) - offset d sum(q), in
//           f32 and in the order of the columns. A token's result does not depend on its batch.
// Roofline  On AVX2, 20 vector operations for 256 products of 4-bit weights and 34 for 8-bit ones.
//           One token is bound by memory.
#if defined(TESSERA_INT8_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_INT8_GEMM_INL_H
#undef TESSERA_INT8_GEMM_INL_H
#else
#define TESSERA_INT8_GEMM_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <bit>

#include "kernels/arch/cpu/vectors-inl.h"
#include "kernels/gemm/cpu/packed.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<uint8_t> kU8;
inline constexpr hn::ScalableTag<int8_t> kI8;
inline constexpr hn::ScalableTag<int16_t> kI16;
inline constexpr hn::ScalableTag<int32_t> kI32;
using Bytes = hn::Vec<decltype(kU8)>;
using Ints = hn::Vec<decltype(kI32)>;

// Which 4-byte dot product instruction the target has: signed by signed, or unsigned by signed.
inline constexpr bool kSignedDot = HWY_ARCH_ARM != 0;
inline constexpr bool kMixedDot = HWY_ARCH_X86 != 0 && HWY_TARGET <= HWY_AVX3_DL;

// 32 activations: x = d * q.
struct alignas(16) Int8Group {
  int8_t q[kGroupSize];
  float d;
  float sum;  // Of d * q.
  float half_sums[2];
};

HWY_INLINE void quantise_group(const float* x, Int8Group& group) {
  constexpr size_t kVectors = kGroupSize / kLanes;
  Floats peaks = hn::Zero(kF32);
  Floats poison = hn::Zero(kF32);  // NaN if any input is not finite, which Max() could hide.
  TESSERA_UNROLL for (size_t v = 0; v < kVectors; ++v) {
    const Floats values = hn::LoadU(kF32, x + v * kLanes);
    peaks = hn::Max(peaks, hn::Abs(values));
    poison = hn::MulAdd(values, hn::Zero(kF32), poison);
  }
  const float peak = hn::ReduceMax(kF32, peaks);
  const Floats inverse = hn::Set(kF32, peak > 0x1p-120F ? 127 / peak : 0);
  group.d = hn::AllFalse(kF32, hn::IsNaN(poison)) ? peak / 127 : NAN;

  const hn::Rebind<int8_t, decltype(kI32)> narrow;
  Ints sums[2] = {hn::Zero(kI32), hn::Zero(kI32)};
  TESSERA_UNROLL for (size_t v = 0; v < kVectors; ++v) {
    const Ints q = hn::NearestInt(hn::Mul(hn::LoadU(kF32, x + v * kLanes), inverse));
    hn::StoreU(hn::DemoteTo(narrow, q), narrow, group.q + v * kLanes);
    sums[2 * v / kVectors] = hn::Add(sums[2 * v / kVectors], q);
  }
  const int64_t first = hn::ReduceSum(kI32, sums[0]);  // A NaN counts as INT_MIN.
  const int64_t second = hn::ReduceSum(kI32, sums[1]);
  group.sum = group.d * static_cast<float>(first + second);
  group.half_sums[0] = group.d * static_cast<float>(first);
  group.half_sums[1] = group.d * static_cast<float>(second);
}

// One group of a panel, in registers.
template <TensorType kType>
class WeightGroup {
 public:
  static constexpr BlockLayout kLayout{kType};

  // With a codebook, the low bits of `nibbles` and `high_bits` are the group's.
  HWY_INLINE WeightGroup(const uint8_t* packed, Floats d, Floats dmin, Ints nibbles,
                         Ints high_bits) {
    Ints entries[4];
    TESSERA_UNROLL for (size_t v = 0; v < kGroupVectors; ++v) {
      codes_[v] = factors(codes(packed + kLayout.scale_bytes * kLanes, v, high_bits, entries));
      if constexpr (kBySign)
        magnitudes_[v] = hn::BitCast(kU8, hn::Abs(hn::BitCast(kI8, codes_[v])));
    }
    TESSERA_UNROLL for (size_t h = 0; h < kParts; ++h) {
      read_scales(packed + h * kLanes, d, dmin, nibbles, h);
      nibbles = hn::ShiftRight<4>(nibbles);
    }
  }

  HWY_INLINE Floats add_product(const Int8Group& x, Floats sums) const {
    Floats scaled = hn::Mul(hn::ConvertTo(kF32, dot(x, 0)), gain_[0]);
    if constexpr (kParts == 2)
      scaled = hn::MulAdd(hn::ConvertTo(kF32, dot(x, 1)), gain_[1], scaled);
    if constexpr (kLayout.has_min || kZero != 0) {
      TESSERA_UNROLL for (size_t h = 0; h < kParts; ++h) sums =
          hn::NegMulAdd(offset_[h], hn::Set(kF32, kParts == 2 ? x.half_sums[h] : x.sum), sums);
    }
    return hn::MulAdd(scaled, hn::Set(kF32, x.d), sums);
  }

 private:
  static constexpr Levels kLevels = levels_of(kType);
  static constexpr int kMin = kLevels.has_table ? std::ranges::min(kLevels.table) : -kLevels.zero;
  static constexpr int kRange =
      kLevels.has_table ? std::ranges::max(kLevels.table) - kMin : (1 << kLevels.bits) - 1;
  // Without a dot instruction, pairs of products are summed in 16 bits: this many pairs fit.
  static constexpr size_t kPairs = 32767 / (2 * 127 * kRange);
  // If not even one pair fits, |w| multiplies x with w's sign.
  static constexpr bool kBySign = !kSignedDot && !kMixedDot && kPairs == 0;
  // The factors in registers are level + kZero.
  static constexpr int kZero = kSignedDot || kBySign ? 0 : -kMin;
  static constexpr size_t kParts = kLayout.halves ? 2 : 1;

  template <int kWidth = 8, int kLow = 0>
  static HWY_INLINE Bytes planes(const uint8_t* packed, size_t v) {
    if constexpr (kLow == kLayout.bits) {
      return hn::Zero(kU8);
    } else if constexpr ((kLayout.bits & kWidth) == 0) {
      return planes<kWidth / 2, kLow>(packed, v);
    } else {
      const hn::ScalableTag<uint16_t> words;  // x86 cannot shift bytes.
      const auto stored =
          hn::BitCast(words, hn::LoadU(kU8, packed + (kLow + v % kWidth) * 4 * kLanes));
      const int shift = static_cast<int>(v / kWidth * kWidth) - kLow;
      const auto moved =
          shift >= 0 ? hn::ShiftRightSame(stored, shift) : hn::ShiftLeftSame(stored, -shift);
      const Bytes plane =
          hn::And(hn::BitCast(kU8, moved), hn::Set(kU8, ((1 << kWidth) - 1) << kLow));
      return hn::Or(plane, planes<kWidth / 2, kLow + kWidth>(packed, v));
    }
  }

  // The entries of kCount rows from `first` on, whose indices are every fourth byte. For up to
  // eight lanes, broadcasts and blends are faster than a gather.
  template <size_t kCount>
  static HWY_INLINE Ints load_entries(const uint8_t* indices, size_t first = 0) {
    if constexpr (kCount == 1) {
      return hn::Set(kI32, static_cast<int32_t>(bytewise_codebook<kType>()[indices[4 * first]]));
    } else {
      const Ints low = load_entries<kCount / 2>(indices, first);
      const Ints high = load_entries<kCount / 2>(indices, first + kCount / 2);
      const hn::ScalableTag<int64_t> pairs;
      if constexpr (kCount == 2)
        return hn::OddEven(high, low);
      else if constexpr (kCount == 4)
        return hn::BitCast(kI32, hn::OddEven(hn::BitCast(pairs, high), hn::BitCast(pairs, low)));
      else
        return hn::ConcatUpperLower(kI32, high, low);
    }
  }

  // Entry `i` of each row's group, with its digits where bytewise_place() puts them.
  static HWY_INLINE Ints gather_entries(const uint8_t* packed, Ints high_bits, size_t i) {
    if constexpr (kLayout.high_bits == 0 && kLanes <= 8)
      return load_entries<kLanes>(packed + i / 4 * 4 * kLanes + i % 4);
    const Ints four = hn::BitCast(kI32, hn::LoadU(kU8, packed + i / 4 * 4 * kLanes));
    Ints indices =
        hn::And(hn::ShiftRightSame(four, static_cast<int>(i % 4 * 8)), hn::Set(kI32, 255));
    constexpr int kHighBits = std::min<int>(kLayout.high_bits, 3);
    const Ints high = hn::ShiftRightSame(high_bits, static_cast<int>(i * kLayout.high_bits));
    if constexpr (kHighBits > 0)
      indices = hn::OrAnd(indices, hn::ShiftLeft<8>(high), hn::Set(kI32, (256 << kHighBits) - 256));
    const Ints entries = hn::GatherIndex(
        kI32, reinterpret_cast<const int32_t*>(bytewise_codebook<kType>()), indices);
    if constexpr (!kLayout.shares_signs()) return entries;
    return hn::OrAnd(entries, hn::ShiftRight<31>(hn::ShiftLeft<28>(high)),
                     hn::Set(kI32, 0x44444444));
  }

  // Byte kByte of bytewise_codebook()'s words. The other bytes' digits fall off the end.
  template <int kByte>
  static constexpr int place_in_byte(int digit) {
    return bytewise_place(digit) / 8 == kByte ? bytewise_place(digit) % 8 : 8;
  }

  template <int kByte>
  static HWY_INLINE Bytes look_up_byte(Bytes indices, hn::Mask<decltype(kU8)> ninth_bit) {
    const uint8_t* table = arranged_codebook<kType, uint8_t, place_in_byte<kByte>>();
    const auto low = hn::IndicesFromVec(kU8, hn::And(indices, hn::Set(kU8, 127)));
    const auto of_128 = [&](size_t first) HWY_ATTR {
      return hn::TwoTablesLookupLanes(hn::Load(kU8, table + first),
                                      hn::Load(kU8, table + first + 64), low);
    };
    const auto eighth_bit = hn::TestBit(indices, hn::Set(kU8, 128));
    const Bytes found = hn::IfThenElse(eighth_bit, of_128(128), of_128(0));
    if constexpr (kLayout.high_bits == 0)
      return found;
    else
      return hn::IfThenElse(ninth_bit, hn::IfThenElse(eighth_bit, of_128(384), of_128(256)), found);
  }

  // gather_entries() from `i` to `i` + 3, by permuting the codebook's bytes. The indices are first
  // transposed, so that interleaving those bytes leaves a vector for each entry.
  static HWY_INLINE void permute_entries(const uint8_t* packed, Ints high_bits, size_t i,
                                         Ints (&entries)[4]) {
    const Bytes rows = hn::BitCast(kU8, hn::Set(kI32, 0x0c080400));
    const Bytes entry =
        hn::Dup128VecFromValues(kU8, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3);
    const Bytes bit = hn::Dup128VecFromValues(kU8, 1, 1, 1, 1, 2, 2, 2, 2, 4, 4, 4, 4, 8, 8, 8, 8);
    const Bytes indices =
        hn::TableLookupBytes(hn::LoadU(kU8, packed + i * kLanes), hn::Add(rows, entry));
    const Bytes high = hn::BitCast(kU8, hn::ShiftRightSame(high_bits, static_cast<int>(i)));
    const auto ninth_bit = hn::TestBit(hn::TableLookupBytes(high, rows), bit);
    const Bytes bytes[] = {look_up_byte<0>(indices, ninth_bit), look_up_byte<1>(indices, ninth_bit),
                           look_up_byte<2>(indices, ninth_bit),
                           look_up_byte<3>(indices, ninth_bit)};
    TESSERA_UNROLL for (size_t half = 0; half < 2; ++half) {
      const auto pairs = [&](Bytes a, Bytes b) HWY_ATTR {
        return hn::BitCast(
            kI16, half == 0 ? hn::InterleaveLower(kU8, a, b) : hn::InterleaveUpper(kU8, a, b));
      };
      const auto first = pairs(bytes[0], bytes[1]), second = pairs(bytes[2], bytes[3]);
      entries[2 * half] = hn::BitCast(kI32, hn::InterleaveLower(kI16, first, second));
      entries[2 * half + 1] = hn::BitCast(kI32, hn::InterleaveUpper(kI16, first, second));
    }
  }

  // Vector v of the codes. `entries` carries a codebook's entries from one call to the next.
  static HWY_INLINE Bytes codes(const uint8_t* packed, size_t v, Ints high_bits,
                                Ints (&entries)[4]) {
    if constexpr (kLayout.entries == 0) {
      return planes(packed, v);
    } else {
      constexpr size_t kEntryVectors = kGroupVectors / kLayout.entries;
      constexpr int kSignBit = kLayout.bits - 1;
      const size_t i = v / kEntryVectors;
      Ints& entry = entries[i % 4];
      if (v % kEntryVectors != 0) {
        entry = hn::ShiftRight<4>(entry);
      } else if constexpr (kMixedDot &&
                           kLayout.high_bits <= 1) {  // AVX-512's VBMI comes with VNNI.
        if (i % 4 == 0) permute_entries(packed, high_bits, i, entries);
      } else {
        entry = gather_entries(packed, high_bits, i);
      }
      const Bytes digits = hn::And(hn::BitCast(kU8, entry), hn::Set(kU8, 15));
      if constexpr (kLayout.shares_signs()) return digits;
      const Ints signs = hn::BitCast(kI32, hn::LoadU(kU8, packed + kLayout.entries * kLanes));
      const int shift = static_cast<int>(v) - kSignBit;
      const Ints moved =
          shift >= 0 ? hn::ShiftRightSame(signs, shift) : hn::ShiftLeftSame(signs, -shift);
      return hn::OrAnd(digits, hn::BitCast(kU8, moved), hn::Set(kU8, 1 << kSignBit));
    }
  }

  static HWY_INLINE Bytes factors(Bytes codes) {
    if constexpr (kLevels.has_table) {
      const Bytes table = hn::BitCast(kU8, hn::LoadDup128(kI8, kLevels.table));
      return hn::TableLookupBytes(hn::Add(table, hn::Set(kU8, kZero)), codes);
    } else {
      return hn::Sub(codes, hn::Set(kU8, kLevels.zero - kZero));
    }
  }

  static HWY_INLINE Ints load_scales(const uint8_t* bytes) {
    return hn::PromoteTo(kI32, hn::LoadU(hn::Rebind<int8_t, decltype(kI32)>(),
                                         reinterpret_cast<const int8_t*>(bytes)));
  }

  HWY_INLINE void read_scales(const uint8_t* bytes, Floats d, Floats dmin, Ints nibbles, size_t h) {
    if constexpr (kLayout.entries > 0) {
      const Floats nibble = hn::ConvertTo(kF32, hn::And(nibbles, hn::Set(kI32, 15)));
      d = hn::Mul(d, hn::MulAdd(nibble, hn::Set(kF32, 2 * kLayout.d_factor),
                                hn::Set(kF32, kLayout.d_factor)));
    } else if constexpr (kLayout.fp8) {
      const Ints byte = load_scales(bytes);
      const Ints normal = hn::Add(hn::ShiftLeft<20>(byte), hn::Set(kI32, (127 + 2) << 23));
      const Floats small = hn::ConvertTo(kF32, byte);
      d = hn::Mul(
          d, hn::IfThenElse(hn::Lt(small, hn::Set(kF32, 8)), small, hn::BitCast(kF32, normal)));
    } else if constexpr (kLayout.halves && kLayout.has_min) {
      const Ints both = load_scales(bytes);
      const Ints nibble = hn::Set(kI32, 15);
      d = hn::Mul(d, hn::ConvertTo(kF32, hn::And(both, nibble)));
      dmin = hn::Mul(dmin, hn::ConvertTo(kF32, hn::And(hn::ShiftRight<4>(both), nibble)));
    } else if constexpr (kLayout.scale_bytes > 0) {
      d = hn::Mul(d, hn::ConvertTo(kF32, load_scales(bytes)));
      if constexpr (kLayout.has_min)
        dmin = hn::Mul(dmin, hn::ConvertTo(kF32, load_scales(bytes + kLanes)));
    }
    static_assert(!kLayout.has_min || kZero == 0);
    gain_[h] = d;
    offset_[h] = kLayout.has_min ? dmin : hn::Mul(d, hn::Set(kF32, kZero));
  }

  static HWY_INLINE auto broadcast_quad(const Int8Group& x, size_t v) {
    int32_t quad = 0;
    std::memcpy(&quad, x.q + 4 * v, sizeof quad);
    return hn::BitCast(kI8, hn::Set(kI32, quad));
  }

  HWY_INLINE auto pair_sums(const Int8Group& x, size_t v) const {
    if constexpr (kBySign) {
      const auto flipped =
          hn::IfNegativeThenNegOrUndefIfZero(hn::BitCast(kI8, codes_[v]), broadcast_quad(x, v));
      return hn::SatWidenMulPairwiseAdd(kI16, magnitudes_[v], flipped);
    } else {
      return hn::SatWidenMulPairwiseAdd(kI16, codes_[v], broadcast_quad(x, v));
    }
  }

  HWY_INLINE Ints dot(const Int8Group& x, size_t part) const {
    constexpr size_t kCount = kGroupVectors / kParts;
    constexpr size_t kRun =
        kSignedDot || kMixedDot ? 1 : std::clamp<size_t>(std::bit_floor(kPairs), 1, kCount);
    Ints sums = hn::Zero(kI32);
    TESSERA_UNROLL for (size_t run = 0; run < kCount; run += kRun) {
      const size_t v = part * kCount + run;
      if constexpr (kSignedDot) {
        sums = hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kI8, codes_[v]), broadcast_quad(x, v),
                                          sums);
      } else if constexpr (kMixedDot) {
        sums = hn::SumOfMulQuadAccumulate(kI32, codes_[v], broadcast_quad(x, v), sums);
      } else {
        auto pairs = pair_sums(x, v);
        TESSERA_UNROLL for (size_t i = 1; i < kRun; ++i) pairs =
            hn::Add(pairs, pair_sums(x, v + i));
        sums = hn::Add(sums, hn::WidenMulPairwiseAdd(kI32, pairs, hn::Set(kI16, 1)));
      }
    }
    return sums;
  }

  Bytes codes_[kGroupVectors];
  Bytes magnitudes_[kGroupVectors];
  Floats gain_[kParts];
  Floats offset_[kParts];
};

// Each row's fields of kBits in a run of words[lane], from field `i` to the end of its word.
template <int kBits>
HWY_INLINE Ints fields_from(const uint8_t* words, int i) {
  if constexpr (kBits == 0) return hn::Zero(kI32);
  const Bytes word = hn::LoadU(kU8, words + i * kBits / 32 * 4 * kLanes);
  return hn::ShiftRightSame(hn::BitCast(kI32, word), i * kBits % 32);
}

// Calls visit(group) for each group of a panel, and returns the panel's end.
template <TensorType kType, class Visit>
HWY_INLINE const uint8_t* walk_panel(const uint8_t* packed, int cols, const Visit& visit) {
  constexpr BlockLayout kLayout(kType);
  constexpr size_t kGroupBytes = kLayout.group_bytes() * kLanes;
  constexpr size_t kPrefetchBytes = 2048;
  for (int col = 0; col < cols; col += kLayout.groups * kGroupSize) {
    const Floats d =
        kLayout.fp8 ? hn::Set(kF32, formats::kFp8Unit) : load_as_floats<kLayout.d_type>(packed);
    const uint8_t* nibbles = packed + kLayout.d_bytes * kLanes;
    const uint8_t* high_bits = nibbles + kLayout.group_scale_bits() * kLanes;
    const Floats dmin =
        kLayout.has_min ? load_as_floats<TensorType::F16>(packed + kLayout.d_bytes * kLanes) : d;
    packed += kLayout.header_bytes() * kLanes;
    for (int group = 0; group < kLayout.groups; ++group, packed += kGroupBytes) {
      TESSERA_UNROLL for (size_t line = 0; line <= kGroupBytes; line += 64)
          hwy::Prefetch(packed + kPrefetchBytes + line);
      visit(WeightGroup<kType>(packed, d, dmin,
                               fields_from<kLayout.group_scale_bits()>(nibbles, group),
                               fields_from<kLayout.group_high_bits()>(high_bits, group)));
    }
  }
  return packed;
}

// out[token][kStripRows] = x w^T, where x is [group][token].
template <TensorType kType>
HWY_NOINLINE HWY_FLATTEN void int8_strip(const uint8_t* packed, int cols, const Int8Group* x,
                                         size_t tokens, float* HWY_RESTRICT out) {
  for (size_t row = 0; row < kStripRows; row += kLanes, out += kLanes) {
    const Int8Group* next = x;
    if (tokens == 1) {
      Floats sums = hn::Zero(kF32);
      packed = walk_panel<kType>(packed, cols, [&](const WeightGroup<kType>& group) HWY_ATTR {
        sums = group.add_product(*next++, sums);
      });
      hn::Store(sums, kF32, out);
      continue;
    }
    float* const end = out + tokens * kStripRows;
    for (float* sums = out; sums != end; sums += kStripRows) hn::Store(hn::Zero(kF32), kF32, sums);
    packed = walk_panel<kType>(packed, cols, [&](const WeightGroup<kType>& group) HWY_ATTR {
      for (float* sums = out; sums != end; sums += kStripRows)
        hn::Store(group.add_product(*next++, hn::Load(kF32, sums)), kF32, sums);
    });
  }
}

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
