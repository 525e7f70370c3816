// Cards whose memory is the host's, such as Strix Halo and DGX Spark.
#pragma once

#include <cstddef>
#include <filesystem>

#include "kernels/quant/tensor_type.h"

namespace tessera::gpu {

// What the runtime says of a card's memory.
struct MemoryReport {
  size_t free = 0;
  size_t total = 0;
};

// For an integrated AMD card and its folder in /sys. Linux allocates from host memory (GTT), unless
// the firmware has set aside even more for the card, which the host then does not see at all.
bool draws_on_host_memory(const std::filesystem::path& pci_device);

// The runtime's figure is only a quota. It ignores what other processes hold of the host's memory,
// and may even exceed the total, as seen `at_start`.
size_t allocatable(MemoryReport now, MemoryReport at_start, size_t host_free);

// CUDA's figure leaves out cached files, such as a model just downloaded, which the system drops on
// demand. `host_free` includes them.
MemoryReport with_page_cache(MemoryReport cuda, size_t host_free);

// Lets the system drop its copy of weights that the card now has. They stay readable.
void release_pages(const HostMatrix& weights);

}  // namespace tessera::gpu
