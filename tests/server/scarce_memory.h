// The test program's operator new, which can be made to fail.
#pragma once

#include <cstddef>

namespace tessera::test {

// While this lives, the `nth` allocation of `least_bytes` or more by another thread throws.
class FailingAllocation {
 public:
  explicit FailingAllocation(int nth, size_t least_bytes = 0);
  FailingAllocation(const FailingAllocation&) = delete;
  FailingAllocation& operator=(const FailingAllocation&) = delete;
  ~FailingAllocation();

  static bool has_failed();
};

}  // namespace tessera::test
