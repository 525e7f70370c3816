// AMD's WMMA, on RDNA 3 and RDNA 4, as MmaTraits (see arch/gpu/fragments.cuh).
//
// The `right` operand is the instruction's A and `left` is B, which transposes the result. Lane l
// then has eight consecutive sums of row l % 16: the first eight in the lower half of the wave and
// the last eight in the upper. Softmax thus needs one exchange between lanes for each row.
#pragma once

#ifdef TESSERA_HIP
#include "kernels/arch/hip/builtins.cuh"
#else
#include "kernels/arch/cuda/emulated_builtins.cuh"
#endif

namespace tessera::gpu {

// What the two generations have in common.
struct Rdna {
  using Chunk = Words<4>;

  static constexpr int kLaneRows = 1;
  static constexpr int kQueryTiles = 1;
  static constexpr int kKeyBuffers = 2;
  static constexpr int kColumnTiles = 4;
  static constexpr bool kCopiesAsync = false;
  static constexpr int kGemmTokens = 128;  // In a large tile of gemm_tiled.cuh.
  static constexpr int kSharedBytes = 64 << 10;
  static constexpr int kAttentionBytes = kSharedBytes;

  static constexpr int row_slot(int /*e*/) { return 0; }
  GPU_INLINE static int row(int /*e*/) { return lane_id() % 16; }
  GPU_INLINE static int col(int e) { return 8 * wave_half() + e; }

  template <class Op>
  GPU_INLINE static float reduce_row(float value, Op op) {
    return op(value, bits_as<float>(amd::swap_halves(bits_as<uint32_t>(value))));
  }

  static constexpr int column_sum(int n, int e) { return e % 4 * kLaneSums + 2 * n + e / 4; }

 protected:
  // Four adjacent columns of eight rows. LDS cannot transpose, so each goes to another fragment.
  struct Quads {
    Words<2> rows[8];

    GPU_INLINE Chunk column(int n) const {
      const auto pair = [&](int i) {
        return permute_bytes(rows[2 * i].at[n / 2], rows[2 * i + 1].at[n / 2],
                             n % 2 == 0 ? 0x5410 : 0x7632);
      };
      return {{pair(0), pair(1), pair(2), pair(3)}};
    }
  };

  // For row `right_row` of the fragments. Its columns are those whose sums this half of the wave
  // would usually have, so column_sum() needs no exchange between lanes.
  template <class Tile>
  GPU_INLINE static Quads load_quads(Tile tile, int row, int chunk, int right_row) {
    Quads quads;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      quads.rows[i] = load_words<2>(at(tile, row, i, chunk, right_row % 8 / 2 * 2 + right_row / 8) +
                                    right_row % 2 * 8);
    return quads;
  }

  GPU_INLINE static int wave_half() { return lane_id() / 16; }

  GPU_INLINE static Chunk rounded(const Sums<float>& s) {
    return {{pack_halves(s.at[0], s.at[1]), pack_halves(s.at[2], s.at[3]),
             pack_halves(s.at[4], s.at[5]), pack_halves(s.at[6], s.at[7])}};
  }

  // tile.at(row + down, chunk + across), where a fragment starts at `row` and `chunk`. In this
  // form, the part that differs between lanes takes few registers, and the rest is a constant
  // offset.
  template <class Tile>
  GPU_INLINE static const uint8_t* at(Tile tile, int row, int down, int chunk, int across) {
    return tile.at(down, chunk % 8 + across) + (row * Tile::kChunks + chunk / 8 * 8) * kChunkBytes;
  }

  // Eight halves from `row` down, of the column that is `col` halves into `chunk`.
  template <class Tile>
  GPU_INLINE static Chunk load_column(Tile tile, int row, int chunk, int col) {
    const auto half = [&](int i) -> uint32_t {
      const int swapped = Tile::swizzle(i) % 2;  // Whether the second chunk lies before the first.
      return load<uint16_t>(at(tile, row, i, chunk, swapped) + (2 * col ^ swapped * kChunkBytes));
    };
    return {{half(0) | half(1) << 16, half(2) | half(3) << 16, half(4) | half(5) << 16,
             half(6) | half(7) << 16}};
  }
};

// A lane holds a whole row of each operand, and the upper half of the wave repeats the lower.
struct Rdna3 : Rdna {
  struct Fragment {
    Chunk first, second;
  };

  template <class Tile>
  GPU_INLINE static Fragment load_left(Tile tile, int row, int chunk) {
    return load_row(tile, row, lane_id() % 16, chunk);
  }

  template <class Tile>
  GPU_INLINE static Fragment load_right(Tile tile, int row, int chunk) {
    return load_row(tile, row, right_row(), chunk);
  }

  template <class Tile>
  GPU_INLINE static Fragment load_right_transposed(Tile tile, int row, int chunk) {
    return {load_column(tile, row, chunk, right_row()),
            load_column(tile, row + 8, chunk, right_row())};
  }

  struct Columns {
    Quads first, second;
  };

  template <class Tile>
  GPU_INLINE static Columns load_columns(Tile tile, int row, int chunk) {
    return {load_quads(tile, row, chunk, right_row()),
            load_quads(tile, row + 8, chunk, right_row())};
  }
  GPU_INLINE static Fragment right_from(const Columns& columns, int n) {
    return {columns.first.column(n), columns.second.column(n)};
  }

  GPU_INLINE static Fragment left_from(const Sums<float>& sums) {
    const Chunk own = rounded(sums);
    Fragment both;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t other = amd::swap_halves(own.at[i]);
      both.first.at[i] = wave_half() == 0 ? own.at[i] : other;
      both.second.at[i] = wave_half() == 0 ? other : own.at[i];
    }
    return both;
  }

  GPU_INLINE static void multiply(Sums<float>& sums, Fragment left, Fragment right) {
    sums = amd::wmma_f16_gfx11(bits_as<Words<8>>(right), bits_as<Words<8>>(left), sums);
  }

  GPU_INLINE static void multiply_bytes(Sums<int>& sums, Fragment left, Fragment right) {
    multiply_chunk(sums, left, right, 0);
    multiply_chunk(sums, left, right, 1);
  }

  GPU_INLINE static void multiply_chunk(Sums<int>& sums, Fragment left, Fragment right, int chunk) {
    sums = chunk == 0 ? amd::wmma_i8_gfx11(right.first, left.first, sums)
                      : amd::wmma_i8_gfx11(right.second, left.second, sums);
  }

 private:
  // The instruction alternates A's rows between the halves of the wave. Loading them in this order
  // gives each half eight consecutive ones.
  GPU_INLINE static int right_row() { return lane_id() % 2 * 8 + lane_id() % 16 / 2; }

  template <class Tile>
  GPU_INLINE static Fragment load_row(Tile tile, int row, int down, int chunk) {
    return {load_words(at(tile, row, down, chunk, 0)), load_words(at(tile, row, down, chunk, 1))};
  }
};

// A lane holds half a row of each operand: the first chunk in the lower half of the wave, and the
// second in the upper. The instruction orders k differently, which is harmless as both operands do.
struct Rdna4 : Rdna {
  using Fragment = Chunk;

  template <class Tile>
  GPU_INLINE static Fragment load_left(Tile tile, int row, int chunk) {
    return load_words(at(tile, row, lane_id() % 16, chunk, wave_half()));
  }

  template <class Tile>
  GPU_INLINE static Fragment load_right(Tile tile, int row, int chunk) {
    return load_left(tile, row, chunk);
  }

  template <class Tile>
  GPU_INLINE static Fragment load_right_transposed(Tile tile, int row, int chunk) {
    return load_column(tile, row + 8 * wave_half(), chunk, lane_id() % 16);
  }

  template <class Tile>
  GPU_INLINE static Quads load_columns(Tile tile, int row, int chunk) {
    return load_quads(tile, row + 8 * wave_half(), chunk, lane_id() % 16);
  }
  GPU_INLINE static Fragment right_from(const Quads& columns, int n) { return columns.column(n); }

  GPU_INLINE static Fragment left_from(const Sums<float>& sums) { return rounded(sums); }

  GPU_INLINE static void multiply(Sums<float>& sums, Fragment left, Fragment right) {
    sums = amd::wmma_f16_gfx12(right, left, sums);
  }

  GPU_INLINE static void multiply_bytes(Sums<int>& sums, Fragment left, Fragment right) {
    sums = amd::wmma_i8_gfx12({{right.at[0], right.at[1]}}, {{left.at[0], left.at[1]}}, sums);
    sums = amd::wmma_i8_gfx12({{right.at[2], right.at[3]}}, {{left.at[2], left.at[3]}}, sums);
  }

  GPU_INLINE static void multiply_chunk(Sums<int>& sums, Fragment left, Fragment right, int chunk) {
    sums = amd::wmma_i8_gfx12(spread(right, chunk), spread(left, chunk), sums);
  }

 private:
  // One chunk over the whole wave: the half that holds it keeps eight bytes and passes on eight.
  GPU_INLINE static Words<2> spread(Fragment fragment, int chunk) {
    const auto word = [&](int i) {
      const uint32_t kept = fragment.at[i];
      const uint32_t passed = amd::swap_halves(fragment.at[2 + i]);
      return wave_half() == chunk ? kept : passed;
    };
    return {{word(0), word(1)}};
  }
};

}  // namespace tessera::gpu
