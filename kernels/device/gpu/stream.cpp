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

void Stream::launch_erased(const void* kernel, Grid grid, void** args) {
  if (grid.shared_bytes > shared_bytes)
    throw std::runtime_error("a kernel asks for more shared memory than its set allows");
  if (configured_.insert(kernel).second) {
    // The setting is the kernel's, not the stream's, and several sets may share a kernel.
    int device = 0;
    int most = 0;
    check(cudaGetDevice(&device), "configuring a kernel");
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          "configuring a kernel");
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               most - static_cast<int>(attributes.sharedSizeBytes)),
          "configuring a kernel");
    // Kernels share a multiprocessor only if they divide its L1 memory alike.
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             grid.prefer == Grid::Prefer::kCache ? cudaSharedmemCarveoutMaxL1
                                                                 : cudaSharedmemCarveoutMaxShared),
        "configuring a kernel");
  }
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
