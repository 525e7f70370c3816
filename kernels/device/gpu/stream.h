// A stream, and what a kernel's launcher needs to know of the card behind it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <type_traits>
#include <unordered_map>

#include "kernels/device/gpu/runtime.h"
#include "kernels/device/types.h"

namespace tessera::gpu {

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

Owned<StreamHandle> create_stream();  // On the selected device.

struct Grid {
  // NVIDIA's shared memory and L1 cache are one. A kernel keeps the division of its first launch.
  enum class Prefer : uint8_t { kShared, kCache };

  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  Prefer prefer = Prefer::kShared;
};

inline constexpr int kRtxSharedBytes = 99 << 10;  // For one block, of a multiprocessor's 100 KB.

class Graph;

struct Stream {
  StreamHandle handle = nullptr;
  Graph* capturing = nullptr;  // The graph that is capturing the stream, if any.
  Phase phase = Phase::kPrefill;
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one block may have.
  // Programmatic dependent launch: whether a kernel may start while the one before it still runs;
  // see await_inputs().
  bool overlap = false;
  // After a short copy or a step's plan the next kernel may not start early: it expects these to be
  // complete from its start.
  bool just_copied = false;

  // For use within one op. GpuDevice::reserve() sizes it; see kMinScratchBytes.
  void* scratch = nullptr;

  // Both are null unless the device keeps a Trace.
  std::set<std::string>* kernels_run = nullptr;
  unsigned long long* key_tiles_loaded = nullptr;

  bool decodes() const { return phase == Phase::kDecode; }

  void note(const char* kernel) const {
    if (kernels_run != nullptr) kernels_run->insert(kernel);
  }

  template <class... Params>
  void launch(void (*kernel)(Params...), Grid grid, std::type_identity_t<Params>... args) {
    void* pointers[] = {&args...};
    launch_erased(reinterpret_cast<const void*>(kernel), grid, pointers);
  }

 private:
  void launch_erased(const void* kernel, Grid grid, void** args);

  std::unordered_map<const void*, int> static_bytes_;  // Of the kernels launched so far.
};

}  // namespace tessera::gpu
