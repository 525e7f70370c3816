// MMA fragments: the interface that tensor-core and WMMA kernels share between vendors.
//
// An `MmaTraits` class wraps one architecture's matrix instruction. Every MMA is 16 x 16:
// sums[row][col] += left[row] . right[col], over 32 bytes: 16 halves or 32 signed bytes.
//
//   Fragment                            A lane's share of 16 rows x 32 bytes.
//   load_left(tile, row, chunk)         From a SharedTile, starting at a row and a 16-byte chunk.
//   load_right(tile, row, chunk)
//   load_right_transposed(tile, row, chunk)   Halves: the tile's columns become right's rows.
//   load_columns(tile, row, chunk)      The same for kColumnTiles fragments at once, in wide words.
//   right_from(columns, n)              One of those. They may deal out the columns in any order:
//   column_sum(n, e)                    this sum of their results is the usual sum e of tile n.
//   left_from(sums)                     Sums rounded to f16, as the next MMA's left operand.
//   multiply(sums, left, right)         Halves into Sums<float>.
//   multiply_bytes(sums, left, right)   Signed bytes into Sums<int>.
//   multiply_chunk(sums, left, right, chunk)  The same over one of the two chunks.
//   row(e), col(e)                      Where this lane's sum e lies. Sums 2i and 2i + 1 are
//                                       neighbours in one row, starting at an even column.
//   kLaneRows, row_slot(e)              How many rows a lane has sums of, and which of them has e.
//   reduce_row(value, op)               Over the lanes that share a row.
//   kQueryTiles, kKeyBuffers            Attention's 16-row tiles for each warp in prefill, and its
//                                       buffers of keys or values in decode.
//   kCopiesAsync                        Whether copy_async() returns before the bytes arrive.
//   kSharedBytes                        The most shared memory for a block.
//   kAttentionBytes                     The most with which two blocks fit on a multiprocessor.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"

namespace tessera::gpu {

inline constexpr int kFragmentRows = 16;
inline constexpr int kLaneSums = 8;
inline constexpr int kChunkBytes = 16;

template <class T>
struct Sums {
  T at[kLaneSums];
};

// Rows in shared memory, with chunks swizzled so that one chunk of eight rows covers all banks.
template <int kRowBytes>
struct SharedTile {
  static constexpr int kChunks = kRowBytes / kChunkBytes;

  uint8_t* data;

  GPU_INLINE static int swizzle(int row) {
    return kChunks >= 8 ? row & 7 : kChunks == 4 ? row >> 1 & 3 : row >> 2 & 1;
  }

  GPU_INLINE uint8_t* at(int row, int chunk) const {
    return data + row * kRowBytes + (chunk ^ swizzle(row)) * kChunkBytes;
  }
};

}  // namespace tessera::gpu
