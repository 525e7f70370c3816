#include "kernels/device/gpu/unified_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>

namespace tessera::gpu {
namespace {

size_t minus(size_t a, size_t b) { return a - std::min(a, b); }

}  // namespace

bool draws_on_host_memory(const std::filesystem::path& pci_device) {
  size_t set_aside = 0;
  size_t shared = SIZE_MAX;
  std::ifstream(pci_device / "mem_info_vram_total") >> set_aside;
  std::ifstream(pci_device / "mem_info_gtt_total") >> shared;
  return shared > set_aside;
}

size_t allocatable(MemoryReport now, MemoryReport at_start, size_t host_free) {
  return std::min(minus(now.free, minus(at_start.free, at_start.total)), host_free);
}

MemoryReport with_page_cache(MemoryReport cuda, size_t host_free) {
  return {std::min(cuda.total, host_free), cuda.total};
}

void release_pages(const HostMatrix& weights) {
  const size_t lead = reinterpret_cast<uintptr_t>(weights.data) % getpagesize();
  // Unlike MADV_DONTNEED this keeps the contents of any kind of memory. It is only advice.
  madvise(const_cast<uint8_t*>(weights.data) - lead, lead + weights.bytes(), MADV_PAGEOUT);
}

}  // namespace tessera::gpu
