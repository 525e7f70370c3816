#include <cstdint>

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/device/gpu/short_copy.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 256;
#ifdef TESSERA_HIP
constexpr size_t kMaxBytes = 0;  // Its runtime has kernels of its own for short copies.
#else
constexpr size_t kMaxBytes = 128 << 10;
#endif

// The host rewrites pinned memory without the caches knowing, hence `volatile`.
__global__ void copy_kernel(uint32_t* to, const volatile uint32_t* from, int words) {
  begin_kernel();
  const int word = blockIdx.x * kThreads + threadIdx.x;
  if (word < words) to[word] = from[word];
}

}  // namespace

bool try_short_copy(Stream& stream, void* to, const void* from, size_t bytes) {
  const uintptr_t all_bits =
      reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes;
  if (bytes == 0 || bytes > kMaxBytes || all_bits % sizeof(uint32_t) != 0) return false;
  const int words = static_cast<int>(bytes / sizeof(uint32_t));
  stream.note("copy/short");
  stream.just_copied = false;  // This kernel reads nothing early.
  stream.launch(copy_kernel, {dim3(ceil_div(words, kThreads)), kThreads},
                static_cast<uint32_t*>(to), static_cast<const uint32_t*>(from), words);
  stream.just_copied = true;
  return true;
}

}  // namespace tessera::gpu
