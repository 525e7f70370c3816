#include "tests/server/scarce_memory.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

namespace tessera::test {
namespace {

std::atomic<int> left = 0;
std::atomic<size_t> least = 0;
thread_local bool is_spared = false;

void* allocate(size_t bytes) { return std::malloc(std::max<size_t>(bytes, 1)); }

bool fails(size_t bytes) {
  if (left <= 0 || is_spared || bytes < least) return false;
  return --left == 0;
}

}  // namespace

FailingAllocation::FailingAllocation(int nth, size_t least_bytes) {
  is_spared = true;
  least = least_bytes;
  left = nth;
}

FailingAllocation::~FailingAllocation() { left = 0; }

bool FailingAllocation::has_failed() { return left <= 0; }

}  // namespace tessera::test

void* operator new(size_t bytes) {
  void* memory = tessera::test::fails(bytes) ? nullptr : tessera::test::allocate(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

// A sanitizer has its own of each form, and they must be paired.
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return tessera::test::allocate(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
