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

#include "kernels/blocks.h"
#include "kernels/gpu/intrinsics.cuh"
#include "kernels/gpu/matrix.h"

namespace tessera::gpu {

inline constexpr int kTileSteps = 4;
inline constexpr int kStepCols = 16;

// Byte `index` of a lane's quad is this column of its step.
GPU_INLINE int quad_column(int lane, int index) { return lane % 4 * 2 + index % 2 * 8 + index / 2; }

// kBits bits of each of a lane's 32 codes. Quad 2 * step + side has one code in each byte.
template <int kBits>
struct Plane {
  static constexpr int kBytes = kWarp * 4 * kBits;
  static constexpr int kPerWord = 8 / kBits;
  static constexpr int kVector = kBits < 4 ? kBits : 4;  // Words in one coalesced access.
  static constexpr uint32_t kMask = 0x01010101U * ((1U << kBits) - 1);

  Words<kVector> vectors[kBits / kVector];

  GPU_INLINE void read(const uint8_t* plane, int lane) {
#pragma unroll
    for (int i = 0; i < kBits / kVector; ++i)
      vectors[i] = reinterpret_cast<const Words<kVector>*>(plane)[i * kWarp + lane];
  }

  GPU_INLINE void write(uint8_t* plane, int lane) const {
#pragma unroll
    for (int i = 0; i < kBits / kVector; ++i)
      reinterpret_cast<Words<kVector>*>(plane)[i * kWarp + lane] = vectors[i];
  }

  GPU_INLINE uint32_t& word(int index) { return vectors[index / kVector].at[index % kVector]; }
  GPU_INLINE uint32_t word(int index) const { return vectors[index / kVector].at[index % kVector]; }

  GPU_INLINE uint32_t get(int quad) const {
    return word(quad / kPerWord) >> (quad % kPerWord * kBits) & kMask;
  }
  GPU_INLINE void set(int quad, uint32_t codes) {
    word(quad / kPerWord) |= (codes & kMask) << (quad % kPerWord * kBits);
  }
};

// Codes of 2, 4 or 8 bits.
template <int kBits>
struct OnePlane : Plane<kBits> {
  GPU_INLINE uint32_t codes(int quad, const Segment& /*segment*/) const { return this->get(quad); }
};

// Codes of 3, 5 or 6 bits.
template <int kLow, int kHigh>
struct TwoPlanes {
  static constexpr int kBytes = Plane<kLow>::kBytes + Plane<kHigh>::kBytes;

  Plane<kLow> low;
  Plane<kHigh> high;

  GPU_INLINE void read(const uint8_t* tile, int lane) {
    low.read(tile, lane);
    high.read(tile + Plane<kLow>::kBytes, lane);
  }
  GPU_INLINE void write(uint8_t* tile, int lane) const {
    low.write(tile, lane);
    high.write(tile + Plane<kLow>::kBytes, lane);
  }
  GPU_INLINE uint32_t codes(int quad, const Segment& /*segment*/) const {
    return low.get(quad) | high.get(quad) << kLow;
  }
  GPU_INLINE void set(int quad, uint32_t codes) {
    low.set(quad, codes);
    high.set(quad, codes >> kLow);
  }
};

// Indices into Segment::table. A quad is four adjacent nibbles, which a byte permute can select by.
struct TablePlane : Plane<4> {
  GPU_INLINE uint32_t codes(int quad, const Segment& segment) const {
    const uint32_t nibbles = word(quad / 2) >> (quad % 2 * 16);
    const uint32_t low = permute_bytes(segment.table[0], segment.table[1], nibbles & 0x7777);
    const uint32_t high = permute_bytes(segment.table[2], segment.table[3], nibbles & 0x7777);
    return permute_bytes(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
  }
  GPU_INLINE void set(int quad, uint32_t codes) {
    const uint32_t pairs = codes | codes >> 4;
    word(quad / 2) |= ((pairs & 0xff) | (pairs >> 8 & 0xff00)) << (quad % 2 * 16);
  }
};

// The schemes of scales. Each has, for a pair of rows, kOwn words in the tile and kShared in the
// slab; affine() gives (scale, offset), which hold for kSteps steps.

struct Affine {
  __half scale, offset;
};

GPU_INLINE Affine as_affine(__half2 pair) { return {__low2half(pair), __high2half(pair)}; }
GPU_INLINE Affine side_of(__half2 scales, int side) {
  return {side == 0 ? __low2half(scales) : __high2half(scales), __half{}};
}

// An f16 scale for 32 weights.
struct HalfScales {
  static constexpr int kOwn = 2, kShared = 0, kSteps = 2;
  static constexpr bool kHasOffset = false;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t*, int step, int side) {
    return side_of(bits_as<__half2>(own[step / 2]), side);
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t*, int step, int side, const Group& g, int) {
    own[step / 2] |= uint32_t{to_half(g.d * g.scale[0])} << (16 * side);
  }
};

// An f16 scale and offset for 32 weights. The offset absorbs the format's zero.
struct HalfScalesAndOffsets {
  static constexpr int kOwn = 4, kShared = 0, kSteps = 2;
  static constexpr bool kHasOffset = true;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t*, int step, int side) {
    return as_affine(bits_as<__half2>(own[step / 2 * 2 + side]));
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t*, int step, int side, const Group& g,
                             int zero) {
    const float scale = g.d * g.scale[0];
    own[step / 2 * 2 + side] = pack_halves(scale, -g.dmin * g.min[0] - scale * zero);
  }
};

// Q4_K: a byte each for the scale and minimum of 32 weights.
struct ByteScalesAndMins {
  static constexpr int kOwn = 2, kShared = 2, kSteps = 2;
  static constexpr bool kHasOffset = true;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t* shared, int step, int side) {
    const __half2 small = minus(biased_halves(own[step / 2], 2 * side, 2 * side + 1), 1024);
    return as_affine(__hmul2(small, bits_as<__half2>(shared[side])));
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t* shared, int step, int side, const Group& g,
                             int) {
    own[step / 2] |= static_cast<uint32_t>(g.scale[0] | g.min[0] << 8) << (16 * side);
    shared[side] = pack_halves(g.d, -g.dmin);
  }
};

// Q3_K and Q6_K: a signed byte for the scale of 16 weights.
struct SignedByteScales {
  static constexpr int kOwn = 2, kShared = 1, kSteps = 1;
  static constexpr bool kHasOffset = false;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t* shared, int step, int side) {
    const int first = step % 2 * 2;
    const __half2 small = minus(biased_halves(own[step / 2], first, first + 1), 1024 + 128);
    return side_of(__hmul2(small, bits_as<__half2>(shared[0])), side);
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t* shared, int step, int side, const Group& g,
                             int) {
    own[step / 2] |= static_cast<uint32_t>(g.scale[step % 2] + 128) << (step % 2 * 16 + 8 * side);
    shared[0] |= uint32_t{to_half(g.d)} << (16 * side);
  }
};

// Q2_K: a nibble each for the scale and minimum of 16 weights.
struct NibbleScalesAndMins {
  static constexpr int kOwn = 2, kShared = 2, kSteps = 1;
  static constexpr bool kHasOffset = true;

  GPU_INLINE static Affine affine(const uint32_t* own, const uint32_t* shared, int step, int side) {
    const uint32_t biased = and_or(own[side] >> (4 * step), 0x000f000f, 0x64006400);
    return as_affine(
        __hmul2(minus(bits_as<__half2>(biased), 1024), bits_as<__half2>(shared[side])));
  }
  GPU_INLINE static void set(uint32_t* own, uint32_t* shared, int step, int side, const Group& g,
                             int) {
    own[side] |= static_cast<uint32_t>(g.scale[step % 2] | g.min[step % 2] << 16) << (4 * step);
    shared[side] = pack_halves(g.d, -g.dmin);
  }
};

// Where the tiles of a strip begin.
template <int kTile, int kHeader, int kTiles>
struct Slabs {
  static constexpr int kTileBytes = kTile;
  static constexpr int kSlabTiles = kTiles;
  static constexpr int kSlabBytes = kHeader + kTiles * kTile;
  static constexpr bool kSharesFactors = kHeader > 0;

  static constexpr int slab_offset(unsigned tile) { return tile / kTiles * kSlabBytes; }
  static constexpr int tile_offset(unsigned tile) {
    return slab_offset(tile) + kHeader + tile % kTiles * kTile;
  }
  static constexpr int strip_bytes(int tiles) { return tile_offset(tiles - 1) + kTile; }
};

// One lane's share of a quantised tile.
template <class Codes, class Scales, int kZero, int kTiles = 4>
struct QuantisedTile : Slabs<Codes::kBytes + 32 * Scales::kOwn, 32 * Scales::kShared, kTiles> {
  static constexpr bool kQuantised = true;
  static constexpr bool kHasOffset = Scales::kHasOffset;
  static constexpr int kScaleSteps = Scales::kSteps;
  static constexpr bool kNibbles = std::is_same_v<Codes, OnePlane<4>>;
  using Own = Words<Scales::kOwn>;
  using Shared = Words<Scales::kShared ? Scales::kShared : 1>;

  Codes planes;
  Own own;
  Shared shared;

  // `strip` may be in global or shared memory.
  GPU_INLINE void read(const uint8_t* strip, int tile, int lane) {
    const uint8_t* start = strip + this->tile_offset(tile);
    planes.read(start, lane);
    own = reinterpret_cast<const Own*>(start + Codes::kBytes)[lane / 4];
    if constexpr (Scales::kShared > 0)
      shared = reinterpret_cast<const Shared*>(strip + this->slab_offset(tile))[lane / 4];
  }

  GPU_INLINE void write(uint8_t* strip, int tile, int lane) const {
    uint8_t* start = strip + this->tile_offset(tile);
    planes.write(start, lane);
    if (lane % 4 != 0) return;
    reinterpret_cast<Own*>(start + Codes::kBytes)[lane / 4] = own;
    if (Scales::kShared > 0 && tile % kTiles == 0)
      reinterpret_cast<Shared*>(strip + this->slab_offset(tile))[lane / 4] = shared;
  }

  // Takes a quad from the group that holds its step. The tile must have started as zeros.
  GPU_INLINE void set(int step, int side, int lane, const Group& group, int zero) {
    uint32_t codes = 0;
    for (int i = 0; i < 4; ++i)
      codes |= uint32_t{group.codes[step % 2 * kStepCols + quad_column(lane, i)]} << (8 * i);
    planes.set(2 * step + side, codes);
    Scales::set(own.at, shared.at, step, side, group, zero);
  }

  GPU_INLINE Affine affine(int step, int side) const {
    return Scales::affine(own.at, shared.at, step, side);
  }

  // A quad's code - zero, as signed bytes.
  GPU_INLINE uint32_t levels(int step, int side, const Segment& segment) const {
    const uint32_t codes = planes.codes(2 * step + side, segment);
    return kZero == 0 ? codes : (codes + 0x01010101U * (128 - kZero)) ^ 0x80808080U;
  }

  // A step's codes as an A operand of subnormal halves, which takes nothing but masks.
  GPU_INLINE Words<4> raw_fragment(int step, const Segment& segment) const {
    if constexpr (kNibbles) {
      const uint32_t word = planes.word(step);
      return {
          {word & 0x000f000f, word & 0x00f000f0, word >> 8 & 0x000f000f, word >> 8 & 0x00f000f0}};
    } else {
      const uint32_t even = planes.codes(2 * step, segment);
      const uint32_t odd = planes.codes(2 * step + 1, segment);
      return {{even & 0x00ff00ff, odd & 0x00ff00ff, permute_bytes(even, 0, 0x4341),
               permute_bytes(odd, 0, 0x4341)}};
    }
  }

  // The product of a group's weights with some values, from that of its raw codes and their total.
  GPU_INLINE float scaled(int step, int side, float raw, float total) const {
    const Affine a = affine(step, side);
    const float dot = raw * (kNibbles && side == 1 ? 0x1p20F : 0x1p24F);
    const float product = __half2float(a.scale) * (kZero != 0 ? dot - kZero * total : dot);
    return kHasOffset ? product + __half2float(a.offset) * total : product;
  }

  // Two f16 weights: columns 2t and 2t + 1 of the step, plus 8 * `upper`.
  GPU_INLINE uint32_t halves(int step, int side, int upper, const Segment& segment) const {
    __half2 level;
    if constexpr (kNibbles) {
      // A nibble becomes part of a mantissa where it lies: that of 1024 or, higher up, of 64.
      const uint32_t word = planes.word(step) >> (8 * upper);
      level = side == 0
                  ? minus(bits_as<__half2>(and_or(word, 0x000f000f, 0x64006400)), 1024 + kZero)
                  : minus(bits_as<__half2>(and_or(word, 0x00f000f0, 0x54005400)), 64 + kZero);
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

  Words<4> steps[kTileSteps];

  GPU_INLINE void read(const uint8_t* strip, int tile, int lane) {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      steps[step] =
          reinterpret_cast<const Words<4>*>(strip + tile_offset(tile))[step * kWarp + lane];
  }

  GPU_INLINE void write(uint8_t* strip, int tile, int lane) const {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step)
      reinterpret_cast<Words<4>*>(strip + tile_offset(tile))[step * kWarp + lane] = steps[step];
  }

  GPU_INLINE Words<4> raw_fragment(int step, const Segment& /*segment*/) const {
    return steps[step];
  }

  GPU_INLINE uint32_t halves(int step, int side, int upper, const Segment& /*segment*/) const {
    return steps[step].at[2 * upper + side];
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
    case Layout::kQ4: return visit(TileTag<QuantisedTile<OnePlane<4>, HalfScales, 8>>{});
    case Layout::kQ4Min:
      return visit(TileTag<QuantisedTile<OnePlane<4>, HalfScalesAndOffsets, 0>>{});
    case Layout::kQ5Min:
      return visit(TileTag<QuantisedTile<TwoPlanes<4, 1>, HalfScalesAndOffsets, 0>>{});
    case Layout::kTable4: return visit(TileTag<QuantisedTile<TablePlane, HalfScales, 128>>{});
    case Layout::kQ2K: return visit(TileTag<QuantisedTile<OnePlane<2>, NibbleScalesAndMins, 0>>{});
    case Layout::kQ3K: return visit(TileTag<QuantisedTile<TwoPlanes<2, 1>, SignedByteScales, 4>>{});
    case Layout::kQ4K: return visit(TileTag<QuantisedTile<OnePlane<4>, ByteScalesAndMins, 0>>{});
    case Layout::kQ6K:
      return visit(TileTag<QuantisedTile<TwoPlanes<4, 2>, SignedByteScales, 32>>{});
    case Layout::kF16: break;
  }
  return visit(TileTag<HalfTile>{});
}

}  // namespace tessera::gpu
