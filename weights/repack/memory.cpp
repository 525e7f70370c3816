#include "weights/repack/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>

#include "kernels/device/thread_pool.h"

namespace tessera::repack {
namespace {

// Fresh pages, in place of those at `address` if that is not null.
uint8_t* map(uint8_t* address, size_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address != nullptr ? MAP_FIXED : 0);
  void* const pages = mmap(address, bytes, protection, flags, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return static_cast<uint8_t*>(pages);
}

}  // namespace

Memory::~Memory() {
  for (const auto& [end, region] : regions_) munmap(region.data, region.bytes);
}

void Memory::reserve(StoredTensor& tensor, RowWriter write) {
  uint8_t* const data = map(nullptr, tensor.bytes, PROT_NONE);
  const int64_t rows = tensor.elements() / tensor.shape.back();
  regions_.emplace(data + tensor.bytes, Region{data, tensor.bytes, rows, std::move(write)});
  tensor.data = data;
}

void Memory::fill(const uint8_t* address, cpu::ThreadPool* pool) {
  const auto found = regions_.upper_bound(address);
  if (found == regions_.end() || address < found->second.data || found->second.filled) return;
  Region& region = found->second;
  map(region.data, region.bytes, PROT_READ | PROT_WRITE);
  region.filled = true;
  filled_.push_back(&region);

  constexpr int64_t kRun = 32;  // GPTQ and AWQ keep neighbouring rows in one cache line.
  const size_t row_bytes = region.bytes / region.rows;
  const auto write_run = [&](int run, int /*thread*/) {
    for (int64_t row = run * kRun; row < std::min(region.rows, (run + 1) * kRun); ++row)
      region.write(row, region.data + row * row_bytes);
  };
  const auto runs = static_cast<int>((region.rows + kRun - 1) / kRun);
  if (pool != nullptr) return pool->run(runs, write_run);
  for (int run = 0; run < runs; ++run) write_run(run, 0);
}

void Memory::release() {
  for (Region* region : std::exchange(filled_, {})) {
    map(region->data, region->bytes, PROT_NONE);
    region->filled = false;
  }
}

}  // namespace tessera::repack
