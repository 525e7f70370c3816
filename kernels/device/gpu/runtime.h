// The host API of CUDA or HIP under one set of names. The two differ mostly in their prefix.
#pragma once

#ifdef TESSERA_HIP
#include <hip/hip_runtime_api.h>
#define GPU_API(name) hip##name
#else
#include <cuda_runtime_api.h>
#define GPU_API(name) cuda##name
#endif

namespace tessera::gpu {

using StreamHandle = GPU_API(Stream_t);
using Status = GPU_API(Error_t);

// Throws unless `status` is success. `doing` completes "GPU error while ...".
void check(Status status, const char* doing);

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace tessera::gpu
