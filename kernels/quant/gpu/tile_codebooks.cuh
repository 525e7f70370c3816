// The planes of codes that are indices into a codebook. The whole warp must expand them before they
// have any codes to give. Where one struct serves several types, bytes() says how much each needs.
//
// A codebook's entry spans several lanes' columns. Were each lane to look up every entry that it
// has a share of, L1 would be the bottleneck. So each entry is looked up once, by one of its lanes,
// and the lanes then trade digits.
#pragma once

#include "kernels/quant/gpu/tile_codes.cuh"

namespace tessera::gpu {

// Digits 2t and 2t + 1 lie in different bytes, and bits 0 and 1 of t choose a nibble and its half.
constexpr int lanewise_place(int i) { return i % 2 * 8 + i / 2 % 2 * 4 + i / 4 * 2; }

template <TensorType kType>
GPU_INLINE const uint16_t* lanewise_codebook() {
  return arranged_codebook<kType, uint16_t, lanewise_place>();
}

// The entries of both sides, in the halves of a word.
GPU_INLINE uint32_t look_up(const uint16_t* codebook, uint32_t even, uint32_t odd) {
  return codebook[even] + codebook[odd] * 0x10000U;
}

GPU_INLINE uint32_t byte_of(uint32_t word, int index) {
  return permute_bytes(word, 0, 0x4440 | index);
}

// The number whose two bytes are byte `index` of each word. Those of `high` must be below 128.
GPU_INLINE uint32_t join_bytes(uint32_t low, uint32_t high, int index) {
#ifdef TESSERA_HIP
  return permute_bytes(low, high, 0x40 + 0x11 * index) & 0xffff;
#else
  return select_bytes(low, high, 0xcc40 + 0x11 * index);
#endif
}

// With the lane that differs in `lane_bit`: the lower lane ends up with the even fields of both
// words and the upper lane with the odd ones, each in the order of the lanes.
template <int kFieldBits>
GPU_INLINE uint32_t trade_fields(uint32_t own, int lane_bit) {
  constexpr uint32_t kEven = 0xffffffffU / ((1 << kFieldBits) + 1);
  const bool upper = (lane_id() & lane_bit) != 0;
  const uint32_t theirs = shuffle_xor(own, lane_bit);
  const uint32_t moved = __funnelshift_l(theirs, theirs, upper ? 32 - kFieldBits : kFieldBits);
  return blend_bits(upper ? ~kEven : kEven, own, moved);
}

// For entries of eight weights. Lane t has index(2 * group + side) of entry t of each group: four
// lookups and four trades a tile.
template <class Index>
GPU_INLINE void expand_octets(const uint16_t* codebook, Index index, Plane<2>& digits) {
#pragma unroll
  for (int group = 0; group < 2; ++group) {
    const uint32_t entries = look_up(codebook, index(2 * group), index(2 * group + 1));
    digits.word(group) = trade_fields<2>(trade_fields<4>(entries, 1), 2);
  }
}

// IQ2_XXS, which needs nothing but one load.
struct Iq2Planes {
  static constexpr int kBytes = Plane<2>::kBytes;

  Plane<2> stored;  // A word of indices and one of signs.
  SmallTablePlanes expanded;

  GPU_INLINE void read(const uint8_t* tile, int lane) { stored.read(tile, lane); }
  GPU_INLINE void write(uint8_t* tile, int lane) const { stored.write(tile, lane); }

  GPU_INLINE void expand(TensorType /*type*/) {
    expand_octets(
        lanewise_codebook<TensorType::IQ2_XXS>(), [&](int i) { return byte_of(stored.word(0), i); },
        expanded.digits);
    expanded.signs.word(0) = stored.word(1);
  }

  GPU_INLINE uint32_t codes(int quad, const Segment& segment) const {
    return expanded.codes(quad, segment);
  }
  GPU_INLINE void set(int quad, uint32_t codes, int lane, const Group& group, TensorType /*type*/) {
    expanded.set(quad, codes);
    stored.word(0) |= uint32_t{group.entries[lane % 4]} << (quad / 4 * 16 + quad % 2 * 8);
    stored.word(1) = expanded.signs.word(0);
  }
};

// IQ2_XS, IQ2_S, IQ1_S and IQ1_M: the indices' low bytes, a stream of their high bits, and signs.
// In IQ1 an entry has one sign, so four lanes share two bytes of signs.
struct OctetPlanes {
  static constexpr int high_bits(TensorType type) {
    return type == TensorType::IQ2_XS ? 1 : type == TensorType::IQ2_S ? 2 : 3;
  }
  static constexpr bool shares_signs(TensorType type) { return high_bits(type) == 3; }
  static constexpr int signs_at(TensorType type) {
    return Plane<1>::kBytes + kWarp / 2 * high_bits(type);
  }
  static constexpr int bytes(TensorType type) {
    return signs_at(type) + (shares_signs(type) ? kWarp / 2 : SignPlane::kBytes);
  }
  static constexpr int kBytes = 2 * Plane<1>::kBytes + kWarp;

  Plane<1> low_bytes;
  uint32_t high[2];  // As read: two bytes of the stream. As set: the lane's bits, in the first.
  uint32_t signs, sign_order;
  SmallTablePlanes expanded;

  GPU_INLINE void read(const uint8_t* tile, int lane, TensorType type) {
    low_bytes.read(tile, lane);
    const uint8_t* stream = tile + (Plane<1>::kBytes + lane * high_bits(type) / 2U);
    high[0] = stream[0];
    high[1] = stream[1];
    signs = load<uint32_t>(tile + (signs_at(type) + 4 * (shares_signs(type) ? lane / 8 : lane)));
    sign_order = !shares_signs(type) ? 0x3210 : (lane & 4) == 0 ? 0x1100 : 0x3322;
  }

  GPU_INLINE void write(uint8_t* tile, int lane, TensorType type) const {
    low_bytes.write(tile, lane);
    const int bits = high_bits(type);
    const uint32_t of_two_lanes = high[0] | shuffle_xor(high[0], 1) << (4 * bits);
    for (int i = 0; i < bits && lane % 2 == 0; ++i)
      tile[Plane<1>::kBytes + lane / 2 * bits + i] = of_two_lanes >> (8 * i);
    if (!shares_signs(type))
      expanded.signs.write(tile + signs_at(type), lane);
    else if (lane % 4 == 0)
      store<uint16_t>(tile + signs_at(type) + lane / 2,
                      permute_bytes(expanded.signs.word(0), 0, 0x4420));
  }

  GPU_INLINE void expand(TensorType type) {
    const uint16_t* codebook = type == TensorType::IQ2_XS  ? lanewise_codebook<TensorType::IQ2_XS>()
                               : type == TensorType::IQ2_S ? lanewise_codebook<TensorType::IQ2_S>()
                                                           : lanewise_codebook<TensorType::IQ1_S>();
    const int bits = high_bits(type);
    const uint32_t own = (high[0] | high[1] << 8) << (8 - (lane_id() & bits & 1) * 4);
    const auto index = [&](int i) {
      return and_or(own >> (i * bits), (256 << bits) - 256, byte_of(low_bytes.word(0), i));
    };
    expand_octets(codebook, index, expanded.digits);
    expanded.signs.word(0) = permute_bytes(signs, 0, sign_order);
  }

  GPU_INLINE uint32_t codes(int quad, const Segment& segment) const {
    return expanded.codes(quad, segment);
  }
  GPU_INLINE void set(int quad, uint32_t codes, int lane, const Group& group, TensorType type) {
    const uint32_t index = group.entries[lane % 4];
    const int i = quad / 4 * 2 + quad % 2;
    expanded.set(quad, codes);
    low_bytes.word(0) |= (index & 0xff) << (8 * i);
    high[0] |= index >> 8 << (i * high_bits(type));
  }
};

// IQ3_S and IQ3_XXS, whose indices have no ninth bit. Each quad has one index, of one of the two
// entries of four weights that the lane and its neighbour share. A digit is the index of a
// magnitude in Segment::table.
struct Iq3Planes {
  static constexpr int kNinthBitsAt = Plane<2>::kBytes + Plane<1>::kBytes;
  static constexpr int kBytes = kNinthBitsAt + kWarp;
  static constexpr int bytes(TensorType type) {
    return type == TensorType::IQ3_S ? kBytes : kNinthBitsAt;
  }

  Plane<2> low_bytes;
  Plane<1> sign_bits;
  // Those of word w of `low_bytes` are bit w of each byte. Four lanes share a word of the tile.
  uint32_t ninth_bits;
  Plane<4> digits;

  GPU_INLINE void read(const uint8_t* tile, int lane, TensorType type) {
    low_bytes.read(tile, lane);
    sign_bits.read(tile + Plane<2>::kBytes, lane);
    // If there are none, expand() ignores these.
    ninth_bits = load<uint32_t>(tile + (bytes(type) - kWarp + (lane & ~3))) >> (lane % 4U * 2);
  }
  GPU_INLINE void write(uint8_t* tile, int lane, TensorType type) const {
    low_bytes.write(tile, lane);
    sign_bits.write(tile + Plane<2>::kBytes, lane);
    const uint32_t of_four_lanes = warp_reduce<4>(ninth_bits << (lane % 4 * 2), Sum{});
    if (type == TensorType::IQ3_S && lane % 4 == 0)
      store(tile + kNinthBitsAt + lane, of_four_lanes);
  }

  GPU_INLINE void expand(TensorType type) {
    const bool large = type == TensorType::IQ3_S;
    const uint16_t* codebook =
        large ? lanewise_codebook<TensorType::IQ3_S>() : lanewise_codebook<TensorType::IQ3_XXS>();
    const auto index = [&](int quad) {
      const uint32_t high_bytes = ninth_bits >> (quad / 4) & (large ? Plane<1>::kMask : 0);
      return join_bytes(low_bytes.word(quad / 4), high_bytes, quad % 4);
    };
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      digits.word(step) =
          trade_fields<4>(look_up(codebook, index(2 * step), index(2 * step + 1)), 1);
  }

  GPU_INLINE uint32_t magnitudes(int quad, const Segment& segment) const {
    return select_quad(segment.table[0], segment.table[1], digits.word(quad / 2), quad % 2);
  }
  GPU_INLINE uint32_t signs(int quad) const { return sign_bits.word(0) << (7 - quad) & kTopBits; }

  GPU_INLINE uint32_t codes(int quad, const Segment& segment) const {
    return biased_levels(magnitudes(quad, segment), signs(quad));
  }
  GPU_INLINE void set(int quad, uint32_t codes, int lane, const Group& group, TensorType /*type*/) {
    const uint32_t index = group.entries[quad / 2 % 2 * 4 + lane % 2 * 2 + lane / 2 % 2];
    low_bytes.word(quad / 4) |= (index & 0xff) << (quad % 4 * 8);
    ninth_bits |= index >> 8 << (quad % 4 * 8 + quad / 4);
    sign_bits.set(quad, codes >> 3);
  }
};

}  // namespace tessera::gpu
