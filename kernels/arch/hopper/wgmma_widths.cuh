// wgmma for the multiples of 16 up to 128 that wgmma.cuh lacks, so that a GEMM's N can fit its
// token count closely.
#pragma once

#include "kernels/arch/hopper/wgmma.cuh"

namespace tessera::gpu {

// clang-format off
#define WGMMA_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WGMMA_NAMES_24 WGMMA_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WGMMA_NAMES_40 WGMMA_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define WGMMA_NAMES_48 WGMMA_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WGMMA_NAMES_56 WGMMA_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WGMMA_SUMS_8(i) WGMMA_SUMS_4(i), WGMMA_SUMS_4(i + 4)
#define WGMMA_SUMS_24(i) WGMMA_SUMS_16(i), WGMMA_SUMS_8(i + 16)
#define WGMMA_SUMS_40(i) WGMMA_SUMS_32(i), WGMMA_SUMS_8(i + 32)
#define WGMMA_SUMS_48(i) WGMMA_SUMS_32(i), WGMMA_SUMS_16(i + 32)
#define WGMMA_SUMS_56(i) WGMMA_SUMS_48(i), WGMMA_SUMS_8(i + 48)

WGMMA_DEFINE(16, 8, 8, 9, 10, 11, 12, 13, 14)
WGMMA_DEFINE(48, 24, 24, 25, 26, 27, 28, 29, 30)
WGMMA_DEFINE(80, 40, 40, 41, 42, 43, 44, 45, 46)
WGMMA_DEFINE(96, 48, 48, 49, 50, 51, 52, 53, 54)
WGMMA_DEFINE(112, 56, 56, 57, 58, 59, 60, 61, 62)
// clang-format on

}  // namespace tessera::gpu
