#include "kernels/device/gpu/stream.h"

#include <stdexcept>

namespace tessera::gpu {

void check(Status status, const char* doing) {
  if (status == GPU_API(Success)) return;
  static_cast<void>(GPU_API(GetLastError)());  // A failed allocation need not fail the next call.
  throw std::runtime_error(std::string("GPU error while ") + doing + ": " +
                           GPU_API(GetErrorString)(status));
}

Owned<StreamHandle> create_stream() {
  StreamHandle handle = nullptr;
  check(GPU_API(StreamCreateWithFlags)(&handle, GPU_API(StreamNonBlocking)), "creating a stream");
  return {handle, [](StreamHandle owned) { static_cast<void>(GPU_API(StreamDestroy)(owned)); }};
}

#ifdef TESSERA_HIP

void Stream::launch_erased(const void* kernel, Grid grid, void** args) {
  check(hipLaunchKernel(kernel, grid.blocks, dim3(grid.threads), args, grid.shared_bytes, handle),
        "launching a kernel");
}

#else

namespace {

int card_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device), "configuring a kernel");
  check(cudaDeviceGetAttribute(&value, attribute, device), "configuring a kernel");
  return value;
}

// In percent of a multiprocessor's L1 memory. On Hopper, an RTX card's kernels get only what they
// would have there, so that as many of their blocks run at once.
int shared_carveout(const Stream& stream, Grid::Prefer prefer) {
  if (prefer == Grid::Prefer::kCache) return cudaSharedmemCarveoutMaxL1;
  if (stream.shared_bytes > kRtxSharedBytes ||
      card_attribute(cudaDevAttrComputeCapabilityMajor) != 9)
    return cudaSharedmemCarveoutMaxShared;
  return 100 * kRtxSharedBytes / card_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
}

// These settings are the kernel's, not the stream's. Returns its static shared memory.
int configure(const void* kernel, int carveout) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const auto static_bytes = static_cast<int>(attributes.sharedSizeBytes);
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           card_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - static_bytes),
      "configuring a kernel");
  // Kernels share a multiprocessor only if they divide its L1 memory alike.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout),
        "configuring a kernel");
  return static_bytes;
}

}  // namespace

void Stream::launch_erased(const void* kernel, Grid grid, void** args) {
  if (!static_bytes_.contains(kernel))
    static_bytes_[kernel] = configure(kernel, shared_carveout(*this, grid.prefer));
  if (grid.shared_bytes > 0 && static_bytes_[kernel] + grid.shared_bytes > shared_bytes)
    throw std::runtime_error("a kernel asks for more shared memory than its set allows");
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = handle,
                                  .attrs = &early,
                                  .numAttrs = overlap && !just_copied ? 1U : 0U};
  just_copied = false;
  check(cudaLaunchKernelExC(&config, kernel, args), "launching a kernel");
}

#endif

}  // namespace tessera::gpu
