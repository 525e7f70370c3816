// Matrix fragments that come straight from rows in global memory, 16 bytes a load.
//
// A *slab* is 32 halves of 16 rows: two fragments. A lane holds two *pieces* of it, each a chunk of
// one row. An MMA does not care in which order its columns come, if both operands agree. An
// `MmaTraits` (see fragments.cuh) supports slabs with these members:
//
//   right_row(piece), chunk(piece)   What a lane loads for a right operand. It has pieces of
//                                    kLaneRows rows; for a left operand, those of its sums.
//   load_piece(address)
//   right(slab, index)               One of the slab's two fragments.
//   left_share(slab, index)          The same as a left operand, less what other lanes repeat,
//   whole(share)                     and with it.
//   transposed(right)                By an MMA with the identity, which is exact.
//   column(index, e)                 The slab's column of sum e, in an MMA with such a fragment.
//   kSlabsAhead                      How many slabs attention keeps in flight.
#pragma once

#include "kernels/arch/gpu/fragments.cuh"

namespace tessera::gpu {

inline constexpr int kSlabColumns = 32;
inline constexpr int kSlabFragments = 2;
inline constexpr int kSlabPieces = 2;
inline constexpr int kPieceColumns = 8;

using Piece = Words<4>;

struct Slab {
  Piece pieces[kSlabPieces];
};

// A lane's rows of a slab, as pointers to their first columns.
template <class MmaTraits>
struct LaneRows {
  const uint16_t* at[MmaTraits::kLaneRows];

  // `find` gives the address of one of the 16 rows.
  template <class Find>
  GPU_INLINE static LaneRows of_left(Find find) {
    LaneRows rows;
#pragma unroll
    for (int i = 0; i < MmaTraits::kLaneRows; ++i) rows.at[i] = find(MmaTraits::row(2 * i));
    return rows;
  }

  template <class Find>
  GPU_INLINE static LaneRows of_right(Find find) {
    LaneRows rows;
#pragma unroll
    for (int i = 0; i < MmaTraits::kLaneRows; ++i) rows.at[i] = find(MmaTraits::right_row(i));
    return rows;
  }

  GPU_INLINE Slab slab(int index) const {
    Slab slab;
#pragma unroll
    for (int i = 0; i < kSlabPieces; ++i)
      slab.pieces[i] =
          MmaTraits::load_piece(at[i % MmaTraits::kLaneRows] + MmaTraits::chunk(i) * kPieceColumns +
                                index * kSlabColumns);
    return slab;
  }
};

// Columns `first` and `first + 1` of the identity's row `row`.
GPU_INLINE uint32_t identity_pair(int row, int first) {
  constexpr uint32_t kOne = 0x3c00;
  return row == first ? kOne : row == first + 1 ? kOne << 16 : 0;
}

}  // namespace tessera::gpu
