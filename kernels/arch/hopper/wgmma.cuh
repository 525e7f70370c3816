// Hopper's warpgroup MMA (wgmma): 64 x N x 16, f16 into f32, asynchronous.
//
// Warp w of the group has rows 16w and on. Of each 8 columns j, lane 4g + t has d[4j] and d[4j + 1]
// (row g, columns 2t and 2t + 1), and d[4j + 2] and d[4j + 3] (the same of row g + 8).
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"

namespace tessera::gpu {

inline constexpr int kWarpgroup = 4 * kWarp;

// An operand in shared memory: panels of 128-byte rows, swizzled as SharedTile<128> and TMA do it,
// starting on a multiple of 1,024 bytes.
struct Descriptor {
  uint32_t low;

  // `panel_bytes`, from one 64 columns to the next, matters only to a transposed operand.
  GPU_INLINE static Descriptor of(const void* shared, int panel_bytes = 16) {
    return {(shared_address(shared) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16};
  }
  GPU_INLINE Descriptor operator+(int bytes) const { return {low + (bytes >> 4)}; }
  GPU_INLINE uint64_t bits() const {
    constexpr uint64_t kEightRows = 1024 >> 4, kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRows << 32 | low;
  }
};

// Comes before a batch of wgmmas, after the last write to their registers.
GPU_INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GPU_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
GPU_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of these registers across the fence or wait beside it.
template <int kCount>
GPU_INLINE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
GPU_INLINE void pin(uint4 (&fragments)[kCount]) {
#pragma unroll
  for (uint4& a : fragments)
    asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// Moves registers between the warpgroups of a block. All threads of the group call it.
template <int kRegisters>
GPU_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
GPU_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Inline assembly has no arrays, so each width spells out its registers.
// clang-format off
#define WGMMA_NAMES_16 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_NAMES_32 WGMMA_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_NAMES_64 WGMMA_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_NAMES_128 WGMMA_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_SUMS_16(i) WGMMA_SUMS_4(i), WGMMA_SUMS_4(i + 4), WGMMA_SUMS_4(i + 8), WGMMA_SUMS_4(i + 12)
#define WGMMA_SUMS_32(i) WGMMA_SUMS_16(i), WGMMA_SUMS_16(i + 16)
#define WGMMA_SUMS_64(i) WGMMA_SUMS_32(i), WGMMA_SUMS_32(i + 32)
#define WGMMA_SUMS_128(i) WGMMA_SUMS_64(i), WGMMA_SUMS_64(i + 64)

// d += a b, or d = a b unless `add`. `a` is in registers or in shared memory. The rows of `b` are
// the result's columns, unless kTransposed.
#define WGMMA_DEFINE(N, SUMS, P0, P1, P2, P3, P4, P5, P6)                                        \
  template <bool kTransposed = false>                                                            \
  GPU_INLINE void wgmma(float (&d)[SUMS], uint4 a, Descriptor b, bool add = true) {              \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #P5 ", 0;"                               \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" WGMMA_NAMES_##SUMS   \
                 "}, {%" #P0 ", %" #P1 ", %" #P2 ", %" #P3 "}, %" #P4 ", add, 1, 1, %" #P6 "; }" \
                 : WGMMA_SUMS_##SUMS(0)                                                          \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.bits()), "r"(int{add}),         \
                   "n"(int{kTransposed}));                                                       \
  }                                                                                              \
  GPU_INLINE void wgmma(float (&d)[SUMS], Descriptor a, Descriptor b, bool add = true) {         \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #P2 ", 0;"                               \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" WGMMA_NAMES_##SUMS   \
                 "}, %" #P0 ", %" #P1 ", add, 1, 1, 0, 0; }"                                     \
                 : WGMMA_SUMS_##SUMS(0)                                                          \
                 : "l"(a.bits()), "l"(b.bits()), "r"(int{add}));                                 \
  }

WGMMA_DEFINE(32, 16, 16, 17, 18, 19, 20, 21, 22)
WGMMA_DEFINE(64, 32, 32, 33, 34, 35, 36, 37, 38)
WGMMA_DEFINE(128, 64, 64, 65, 66, 67, 68, 69, 70)
WGMMA_DEFINE(256, 128, 128, 129, 130, 131, 132, 133, 134)

// The same for 32 columns of E4M3.
#define WGMMA_DEFINE_FP8(N, SUMS, P0, P1, P2, P3, P4, P5)                                        \
  GPU_INLINE void wgmma_fp8(float (&d)[SUMS], uint4 a, Descriptor b, bool add) {                 \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #P5 ", 0;"                               \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" WGMMA_NAMES_##SUMS \
                 "}, {%" #P0 ", %" #P1 ", %" #P2 ", %" #P3 "}, %" #P4 ", add, 1, 1; }"           \
                 : WGMMA_SUMS_##SUMS(0)                                                          \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.bits()), "r"(int{add}));        \
  }

WGMMA_DEFINE_FP8(64, 32, 32, 33, 34, 35, 36, 37)
WGMMA_DEFINE_FP8(128, 64, 64, 65, 66, 67, 68, 69)
// clang-format on

}  // namespace tessera::gpu
