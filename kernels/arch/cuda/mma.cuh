// NVIDIA's mma.sync, from Ampere on, as an MmaTraits (see arch/gpu/fragments.cuh).
#pragma once

#include "kernels/arch/gpu/fragments.cuh"

namespace tessera::gpu {

// Four 8 x 8 matrices of halves. Lane l gives the address of row l % 8 of matrix l / 8.
GPU_INLINE uint4 load_matrices(const void* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

GPU_INLINE uint4 load_matrices_transposed(const void* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

// Lane 4g + t gets (row g, columns 2t and 2t + 1), then the same of row g + 8.
GPU_INLINE void mma_m16n8k16(float* d, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same with f16 sums, in pairs. GeForce cards run it twice as fast.
GPU_INLINE void mma_m16n8k16_f16(uint32_t* d, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 "
      "{%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
      : "+r"(d[0]), "+r"(d[1])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

GPU_INLINE void mma_m16n8k32(int* d, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// In E4M3. Cards before RTX 40 lack it, and never come here: see KernelSet::has_fp8.
GPU_INLINE void mma_m16n8k32_fp8(float* d, uint4 a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

GPU_INLINE void mma_m16n8k16(int* d, uint32_t a0, uint32_t a1, uint32_t b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// A 16 x 16 MMA is two instructions, one for each 8 columns.
struct Mma {
  using Fragment = uint4;

  static constexpr int kLaneRows = 2;
  static constexpr int kQueryTiles = 2;
  static constexpr int kKeyBuffers = 2;
  static constexpr int kColumnTiles = 1;
  static constexpr bool kCopiesAsync = true;
  static constexpr int kSharedBytes = 99 << 10;
  static constexpr int kAttentionBytes = 49 << 10;

  static constexpr int row_slot(int e) { return e / 2 % 2; }
  GPU_INLINE static int row(int e) { return lane_id() / 4 + 8 * row_slot(e); }
  GPU_INLINE static int col(int e) { return e / 4 * 8 + lane_id() % 4 * 2 + e % 2; }

  template <class Op>
  GPU_INLINE static float reduce_row(float value, Op op) {
    return warp_reduce<4>(value, op);
  }

  template <class Tile>
  GPU_INLINE static Fragment load_left(Tile tile, int row, int chunk) {
    return load_matrices(tile.at(row + lane_id() % 16, chunk + lane_id() / 16));
  }

  template <class Tile>
  GPU_INLINE static Fragment load_right(Tile tile, int row, int chunk) {
    return load_matrices(
        tile.at(row + lane_id() / 16 * 8 + lane_id() % 8, chunk + lane_id() / 8 % 2));
  }

  template <class Tile>
  GPU_INLINE static Fragment load_right_transposed(Tile tile, int row, int chunk) {
    return load_matrices_transposed(tile.at(row + lane_id() % 16, chunk + lane_id() / 16));
  }

  template <class Tile>
  GPU_INLINE static Fragment load_columns(Tile tile, int row, int chunk) {
    return load_right_transposed(tile, row, chunk);
  }
  GPU_INLINE static Fragment right_from(Fragment columns, int /*n*/) { return columns; }
  static constexpr int column_sum(int /*n*/, int e) { return e; }

  GPU_INLINE static Fragment left_from(const Sums<float>& s) {
    return {pack_halves(s.at[0], s.at[1]), pack_halves(s.at[2], s.at[3]),
            pack_halves(s.at[4], s.at[5]), pack_halves(s.at[6], s.at[7])};
  }

  GPU_INLINE static void multiply(Sums<float>& sums, Fragment left, Fragment right) {
    mma_m16n8k16(sums.at, left, right.x, right.y);
    mma_m16n8k16(sums.at + 4, left, right.z, right.w);
  }

  GPU_INLINE static void multiply_bytes(Sums<int>& sums, Fragment left, Fragment right) {
    mma_m16n8k32(sums.at, left, right.x, right.y);
    mma_m16n8k32(sums.at + 4, left, right.z, right.w);
  }

  GPU_INLINE static void multiply_chunk(Sums<int>& sums, Fragment left, Fragment right, int chunk) {
    const uint2 a = chunk == 0 ? uint2{left.x, left.y} : uint2{left.z, left.w};
    mma_m16n8k16(sums.at, a.x, a.y, chunk == 0 ? right.x : right.y);
    mma_m16n8k16(sums.at + 4, a.x, a.y, chunk == 0 ? right.z : right.w);
  }
};

}  // namespace tessera::gpu
