// How weights lie in GPU memory, and how a lane turns them into operands. All kernels share this.
//
// Tile      16 rows x 64 columns, the work of one warp: planes of codes in lane order, then scales.
//           Lane 4p + t holds rows 2p and 2p + 1, its two *sides*. Of each *step* of 16 columns it
//           holds a *quad*: columns 2t, 2t + 8, 2t + 1, 2t + 9. That is the A operand of mma.sync
//           and wgmma, so no weight moves between lanes, and a gate sits beside its up row.
// Slab      Up to four tiles in a row, after the f16 factors that a K-quant shares among them.
// Strip     The slabs of 16 whole rows. Without shared factors, the last slab may be short.
// Numerics  weight = scale * (code - zero) + offset. Codes are the file's; a scale that the file
//           gives as a product is rounded to f16 once.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/quant/blocks.h"
#include "kernels/quant/gpu/matrix.h"
#include "kernels/quant/gpu/tile_codebooks.cuh"
#include "kernels/quant/gpu/tile_codes.cuh"
#include "kernels/quant/gpu/tile_scales.cuh"

namespace tessera::gpu {

// A part of a tile whose size depends on the file's type, so that one layout can serve several.
template <class Part>
concept SizedByType = requires { Part::bytes(TensorType{}); };

// The width of codes that are used where they lie in their bytes; else 0.
template <class Codes>
constexpr int field_bits() {
  if constexpr (requires { Codes::kFieldBits; })
    return Codes::kFieldBits;
  else
    return 0;
}

// Where the tiles of a strip begin. If their size varies, kTile is the largest.
template <int kTile, int kHeader, int kTiles, bool kVaries = false>
struct Slabs {
  static constexpr int kSlabTiles = kTiles;
  static constexpr int kMaxSlabBytes = kHeader + kTiles * kTile;
  static constexpr bool kSharesFactors = kHeader > 0;

  static constexpr int tile_bytes(const Segment& segment) {
    return kVaries ? segment.tile_bytes : kTile;
  }
  static constexpr int slab_bytes(const Segment& segment) {
    return kHeader + kTiles * tile_bytes(segment);
  }
  static constexpr int slab_offset(const Segment& segment, unsigned tile) {
    return tile / kTiles * slab_bytes(segment);
  }
  static constexpr int tile_offset(const Segment& segment, unsigned tile) {
    return slab_offset(segment, tile) + kHeader + tile % kTiles * tile_bytes(segment);
  }
  static constexpr int strip_bytes(const Segment& segment, int tiles) {
    return tile_offset(segment, tiles - 1) + tile_bytes(segment);
  }
};

// One lane's share of a quantised tile.
template <class Codes, class Scales, int kZero, int kTiles = 4>
struct QuantisedTile : Slabs<Codes::kBytes + 8 * sizeof(typename Scales::Own), 32 * Scales::kShared,
                             kTiles, SizedByType<Codes>> {
  static constexpr bool kQuantised = true;
  static constexpr bool kHasOffset = Scales::kHasOffset;
  static constexpr int kScaleSteps = Scales::kSteps;
  static constexpr bool kHasCodebook = requires(Codes codes) { codes.expand(TensorType{}); };
  static constexpr int kFieldBits = field_bits<Codes>();
  static constexpr bool kHasSigns = requires(Codes codes) { codes.signs(0); };
  // One-byte scales span more binades than a Boost would keep exact.
  static constexpr bool kBoosts =
      !std::is_same_v<Codes, Fp4Plane> && !std::is_same_v<Scales, Fp8Scales>;
  using Own = typename Scales::Own;
  using Shared = Words<Scales::kShared ? Scales::kShared : 1>;

  Codes planes;
  Own own;
  Shared shared;

  static constexpr int code_bytes(TensorType type) {
    if constexpr (SizedByType<Codes>)
      return Codes::bytes(type);
    else
      return Codes::kBytes;
  }
  static constexpr int bytes(TensorType type) {
    if constexpr (SizedByType<Scales>)
      return code_bytes(type) + Scales::bytes(type);
    else
      return code_bytes(type) + 8 * sizeof(Own);
  }

  // `strip` may be in global or shared memory. All lanes of the warp must take part.
  GPU_INLINE void read(const Segment& segment, const uint8_t* strip, int tile, int lane) {
    fetch(segment, strip, tile, lane);
    expand(segment);
  }

  // The two halves of read(), for a kernel that has work to do while the bytes arrive.
  GPU_INLINE void fetch(const Segment& segment, const uint8_t* strip, int tile, int lane) {
    if constexpr (SizedByType<Codes>)
      planes.read(strip + this->tile_offset(segment, tile), lane, segment.type);
    else
      planes.read(strip + this->tile_offset(segment, tile), lane);
    read_scales(segment, strip, tile, lane);
  }
  GPU_INLINE void expand(const Segment& segment) {
    if constexpr (kHasCodebook) planes.expand(segment.type);
  }

  // Enough for affine().
  GPU_INLINE void read_scales(const Segment& segment, const uint8_t* strip, int tile, int lane) {
    const uint8_t* start = strip + this->tile_offset(segment, tile);
    const uint8_t* scales = start + code_bytes(segment.type);
    if constexpr (SizedByType<Scales>)
      own = {{load<uint16_t>(scales + lane / 4 * 2),
              load<uint16_t>(last_plane(segment, start) + lane / 4 * 2)}};
    else
      own = reinterpret_cast<const Own*>(scales)[lane / 4];
    if constexpr (Scales::kShared > 0)
      shared = reinterpret_cast<const Shared*>(strip + this->slab_offset(segment, tile))[lane / 4];
  }

  GPU_INLINE void write(const Segment& segment, uint8_t* strip, int tile, int lane) const {
    uint8_t* start = strip + this->tile_offset(segment, tile);
    uint8_t* scales = start + code_bytes(segment.type);
    if constexpr (SizedByType<Codes>)
      planes.write(start, lane, segment.type);
    else
      planes.write(start, lane);
    if (lane % 4 != 0) return;
    if constexpr (SizedByType<Scales>) {
      store(scales + lane / 4 * 2, own.at[0]);
      store(last_plane(segment, start) + lane / 4 * 2, own.at[1]);
    } else {
      reinterpret_cast<Own*>(scales)[lane / 4] = own;
    }
    if (Scales::kShared > 0 && tile % kTiles == 0)
      reinterpret_cast<Shared*>(strip + this->slab_offset(segment, tile))[lane / 4] = shared;
  }

  template <class Byte>
  GPU_INLINE static Byte* last_plane(const Segment& segment, Byte* tile) {
    return tile + (segment.tile_bytes - Scales::kPlaneBytes);
  }

  // Takes a quad from the group that holds its step. The tile must have started as zeros.
  GPU_INLINE void set(int step, int side, int lane, const Group& group, TensorType type, int zero) {
    uint32_t codes = 0;
    for (int i = 0; i < 4; ++i)
      codes |= uint32_t{group.codes[step % 2 * kStepCols + quad_column(lane, i)]} << (8 * i);
    if constexpr (kHasCodebook)
      planes.set(2 * step + side, codes, lane, group, type);
    else
      planes.set(2 * step + side, codes);
    Scales::set(own.at, shared.at, step, side, group, zero);
  }

  GPU_INLINE Affine affine(int step, int side) const {
    const __half2 f = Scales::factors(own.at, shared.at, step, side, Unboosted{});
    if constexpr (kHasOffset) return {__low2half(f), __high2half(f)};
    return {side == 0 ? __low2half(f) : __high2half(f), __half{}};
  }

  // A quad's code - zero, as signed bytes.
  GPU_INLINE uint32_t levels(int step, int side, const Segment& segment) const {
    const uint32_t codes = planes.codes(2 * step + side, segment);
    return kZero == 0 ? codes : (codes + 0x01010101U * (128 - kZero)) ^ 0x80808080U;
  }

  GPU_INLINE static constexpr int field_place(int step, int side) {
    if constexpr (kFieldBits > 0)
      return Codes::place(2 * step + side);
    else
      return 0;
  }

  // A step's codes, or with kHasSigns its levels, as an A operand of subnormal halves. That takes
  // one mask or permute for each two.
  GPU_INLINE Words<4> raw_fragment(int step, const Segment& segment) const {
    if constexpr (kFieldBits > 0) {
      const uint32_t fields = planes.fields(step);
      const auto pair = [&](int side, int upper) {
        constexpr uint32_t kMask = 0x00010001U * ((1 << kFieldBits) - 1);
        return fields >> (8 * upper) & kMask << field_place(step, side);
      };
      return {{pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)}};
    } else if constexpr (kHasSigns) {
      const auto pair = [&](int side, int upper) {
        const int quad = 2 * step + side;
        return permute_bytes(planes.magnitudes(quad, segment), planes.signs(quad),
                             upper ? 0x7351 : 0x6240);
      };
      return {{pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)}};
    } else if constexpr (requires { planes.expanded; }) {
      return select_halves(segment.table[0], segment.table[1], planes.expanded.indices(step));
    } else {
      return as_halves(planes.codes(2 * step, segment), planes.codes(2 * step + 1, segment));
    }
  }

  // A step's weights over Boost::unit, as an A operand: a mask and one FMA for each two weights,
  // where halves() also has to subtract a bias.
  GPU_INLINE Words<4> boosted_fragment(int step, const Segment& segment,
                                       const BoostWords& boost) const {
    if constexpr (!kBoosts)
      return {{halves(step, 0, 0, segment), halves(step, 1, 0, segment),
               halves(step, 0, 1, segment), halves(step, 1, 1, segment)}};
    else
      return scale_raw(raw_fragment(step, segment), step, boost);
  }

  GPU_INLINE Words<4> scale_raw(Words<4> weights, int step, const BoostWords& boost) const {
    const Boosted gain{boost, {field_place(step, 0), field_place(step, 1)}};
    const auto zero = [&](int side) { return -kZero * 0x1p-24F * (1 << gain.places[side]); };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const __half2 f = Scales::factors(own.at, shared.at, step, i % 2, gain);
      const __half2 offsets = kHasOffset ? f : __hmul2(f, __floats2half2_rn(zero(0), zero(1)));
      const auto both = [](__half2 pair, bool high) {
        return high ? __high2half2(pair) : __low2half2(pair);
      };
      const __half2 raw = bits_as<__half2>(weights.at[i]);
      const __half2 scales = both(f, !kHasOffset && i % 2 == 1);
      weights.at[i] = bits_as<uint32_t>(
          kHasSigns ? __hmul2(raw, scales)
                    : __hfma2(raw, scales, both(offsets, kHasOffset || i % 2 == 1)));
    }
    return weights;
  }

  // Two f16 weights: columns 2t and 2t + 1 of the step, plus 8 * `upper`.
  GPU_INLINE uint32_t halves(int step, int side, int upper, const Segment& segment) const {
    __half2 level;
    if constexpr (kFieldBits > 0) {
      const int place = field_place(step, side) + 8 * upper;
      level =
          minus(biased_fields<kFieldBits>(planes.fields(step), place), field_bias(place) + kZero);
    } else if constexpr (std::is_same_v<Codes, Fp4Plane>) {
      level = planes.levels(2 * step + side, upper, segment);
    } else {
      const uint32_t codes = planes.codes(2 * step + side, segment);
      level = minus(biased_halves(codes, upper, upper + 2), 1024 + kZero);
    }
    const Affine a = affine(step, side);
    return bits_as<uint32_t>(kHasOffset
                                 ? __hfma2(level, __half2half2(a.scale), __half2half2(a.offset))
                                 : __hmul2(level, __half2half2(a.scale)));
  }
};

// One lane's share of an f16 tile, which also holds a file's BF16 and F32.
struct HalfTile : Slabs<kTileRows * kTileCols * 2, 0, 1> {
  static constexpr bool kQuantised = false;
  static constexpr bool kHasOffset = false;
  static constexpr bool kHasCodebook = false, kBoosts = false;
  static constexpr int kScaleSteps = 2;

  Words<4> steps[kTileSteps];

  static constexpr int bytes(TensorType /*type*/) { return kMaxSlabBytes; }

  GPU_INLINE void read(const Segment& segment, const uint8_t* strip, int tile, int lane) {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      steps[step] = reinterpret_cast<const Words<4>*>(
          strip + tile_offset(segment, tile))[step * kWarp + lane];
  }

  GPU_INLINE void fetch(const Segment& segment, const uint8_t* strip, int tile, int lane) {
    read(segment, strip, tile, lane);
  }
  GPU_INLINE void expand(const Segment& /*segment*/) {}
  GPU_INLINE void read_scales(const Segment& /*segment*/, const uint8_t* /*strip*/, int /*tile*/,
                              int /*lane*/) {}

  GPU_INLINE void write(const Segment& segment, uint8_t* strip, int tile, int lane) const {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      reinterpret_cast<Words<4>*>(strip + tile_offset(segment, tile))[step * kWarp + lane] =
          steps[step];
  }

  GPU_INLINE Words<4> boosted_fragment(int step, const Segment& /*segment*/,
                                       const BoostWords& /*boost*/) const {
    return steps[step];
  }

  GPU_INLINE uint32_t halves(int step, int side, int upper, const Segment& /*segment*/) const {
    return steps[step].at[2 * upper + side];
  }
};

// One lane's share of a tile of E4M3 numbers, with an f32 scale for each row. The two tiles of a
// slab have the same scales.
struct Fp8Tile : Slabs<Plane<8>::kBytes + kTileRows * sizeof(float), 0, 2> {
  static constexpr bool kQuantised = false;  // It has no integer levels.
  static constexpr bool kHasOffset = false;
  static constexpr bool kHasCodebook = false, kBoosts = false;
  static constexpr int kScaleSteps = 2;

  Plane<8> codes;
  float2 scales;  // Of its two sides.

  static constexpr int bytes(TensorType /*type*/) { return kMaxSlabBytes / kSlabTiles; }

  GPU_INLINE void read(const Segment& segment, const uint8_t* strip, int tile, int lane) {
    const uint8_t* start = strip + tile_offset(segment, tile);
    codes.read(start, lane);
    scales = reinterpret_cast<const float2*>(start + Plane<8>::kBytes)[lane / 4];
  }

  GPU_INLINE void fetch(const Segment& segment, const uint8_t* strip, int tile, int lane) {
    read(segment, strip, tile, lane);
  }
  GPU_INLINE void expand(const Segment& /*segment*/) {}
  GPU_INLINE void read_scales(const Segment& /*segment*/, const uint8_t* /*strip*/, int /*tile*/,
                              int /*lane*/) {}

  GPU_INLINE void write(const Segment& segment, uint8_t* strip, int tile, int lane) const {
    uint8_t* start = strip + tile_offset(segment, tile);
    codes.write(start, lane);
    if (lane % 4 == 0) reinterpret_cast<float2*>(start + Plane<8>::kBytes)[lane / 4] = scales;
  }

  // Two steps as the A operand of an FP8 matrix instruction.
  GPU_INLINE uint4 operand(int group) const { return bits_as<uint4>(codes.vectors[group]); }

  GPU_INLINE Words<4> boosted_fragment(int step, const Segment& segment,
                                       const BoostWords& /*boost*/) const {
    return {{halves(step, 0, 0, segment), halves(step, 1, 0, segment), halves(step, 0, 1, segment),
             halves(step, 1, 1, segment)}};
  }

  // An E4M3 number's bits, one place below an f16's exponent, are 2^-8 times its value.
  GPU_INLINE uint32_t halves(int step, int side, int upper, const Segment& /*segment*/) const {
    const uint32_t high = codes.word(2 * step + side) << (upper ? 0 : 8);
    const uint32_t small = and_or(high, 0x80008000, high >> 1 & 0x3f803f80);
    const __half2 scale = __float2half2_rn(256 * (side == 0 ? scales.x : scales.y));
    return bits_as<uint32_t>(__hmul2(bits_as<__half2>(small), scale));
  }
};

// One step as the four registers of an A operand.
template <class Tile>
GPU_INLINE Words<4> weight_fragment(const Tile& tile, int step, const Segment& segment) {
  return {{tile.halves(step, 0, 0, segment), tile.halves(step, 1, 0, segment),
           tile.halves(step, 0, 1, segment), tile.halves(step, 1, 1, segment)}};
}

template <class Tile>
struct TileTag {
  using Type = Tile;
};

// Calls `visit` with the TileTag of a layout, on the host or on the device.
#ifndef TESSERA_HIP
#pragma nv_exec_check_disable
#endif
template <class Visit>
__host__ __device__ __forceinline__ auto with_tile(Layout layout, Visit visit) {
  switch (layout) {
    case Layout::kQ8: return visit(TileTag<QuantisedTile<OnePlane<8>, HalfScales, 128, 2>>{});
    case Layout::kQ2: return visit(TileTag<QuantisedTile<OnePlane<2>, RowScales, 1>>{});
    case Layout::kQ4: return visit(TileTag<QuantisedTile<OnePlane<4>, HalfScales, 8>>{});
    case Layout::kQ4Min:
      return visit(TileTag<QuantisedTile<OnePlane<4>, HalfScalesAndOffsets, 0>>{});
    case Layout::kQ5Min:
      return visit(TileTag<QuantisedTile<TwoPlanes<4, 1>, HalfScalesAndOffsets, 0>>{});
    case Layout::kIq4: return visit(TileTag<QuantisedTile<Iq4Plane, HalfScales, 128>>{});
    case Layout::kQ2K: return visit(TileTag<QuantisedTile<OnePlane<2>, NibbleScalesAndMins, 0>>{});
    case Layout::kQ3K: return visit(TileTag<QuantisedTile<ThreeBitPlanes, SignedByteScales, 4>>{});
    case Layout::kQ4K: return visit(TileTag<QuantisedTile<OnePlane<4>, ByteScalesAndMins, 0>>{});
    case Layout::kQ6K:
      return visit(TileTag<QuantisedTile<TwoPlanes<4, 2>, SignedByteScales, 32>>{});
    case Layout::kIq2: return visit(TileTag<QuantisedTile<Iq2Planes, OddNibbleScales<3>, 128>>{});
    case Layout::kIqOctets:
      return visit(TileTag<QuantisedTile<OctetPlanes, OddNibblePlanes, 128>>{});
    case Layout::kIq3: return visit(TileTag<QuantisedTile<Iq3Planes, OddNibbleScales<2>, 128>>{});
    case Layout::kFp2: return visit(TileTag<QuantisedTile<OnePlane<2>, Fp8Scales, 1>>{});
    case Layout::kFp3: return visit(TileTag<QuantisedTile<SmallTablePlanes, Fp8Scales, 128>>{});
    case Layout::kFp4: return visit(TileTag<QuantisedTile<Fp4Plane, Fp8Scales, 128>>{});
    case Layout::kMxfp4: return visit(TileTag<QuantisedTile<Fp4Plane, HalfScales, 128>>{});
    case Layout::kFp8:  // AMD's cards hold these weights as Q8_0.
#if !defined(TESSERA_HIP) && !defined(TESSERA_EMULATED)
      return visit(TileTag<Fp8Tile>{});
#endif
    case Layout::kF16: break;
  }
  return visit(TileTag<HalfTile>{});
}

}  // namespace tessera::gpu
