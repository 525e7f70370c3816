// Tensor maps, and copies of a matrix's boxes by Hopper's Tensor Memory Accelerator (TMA).
#pragma once

#include <cuda.h>

#include "kernels/arch/cuda/ring.cuh"
#include "kernels/device/gpu/runtime.h"

namespace tessera::gpu {

inline constexpr int kPanelCols = 64;  // Halves in one swizzled row of 128 bytes.
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kHopperSharedBytes = 227 << 10;

// Describes a row-major f16 array, to be read in boxes of `box_rows` x kPanelCols. Rows past the
// end read as zeros.
inline CUtensorMap map_halves(const void* data, size_t rows, size_t cols, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "looking for the driver's tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t size[] = {cols, rows};
  const cuuint64_t stride[] = {cols * 2};
  const cuuint32_t box[] = {kPanelCols, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<void*>(data), size, stride, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "making a tensor map");
  return map;
}

// Swizzled panels start on a multiple of 1,024 bytes.
GPU_INLINE uint8_t* aligned_shared() {
  extern __shared__ __align__(1024) uint8_t aligned_shared_memory[];
  return aligned_shared_memory;
}

GPU_INLINE void copy_box(void* shared, const CUtensorMap& map, int row, int col, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(col), "r"(row), "r"(done.address())
      : "memory");
}

}  // namespace tessera::gpu
