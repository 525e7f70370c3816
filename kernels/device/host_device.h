// The annotations for code that is compiled for both the host and a GPU.
#pragma once

#ifdef __HIP__
#include <hip/hip_runtime.h>  // nvcc includes its own unasked.
#endif

// Marks a function that the CPU and the GPU kernels share.
#if defined(__CUDACC__) || defined(__HIP__)
#define TESSERA_HOST_DEVICE __host__ __device__
#else
#define TESSERA_HOST_DEVICE
#endif

// Keeps a loop in such a function rolled on a GPU, where its copies would cost registers.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define TESSERA_NO_UNROLL _Pragma("unroll 1")
#else
#define TESSERA_NO_UNROLL
#endif
