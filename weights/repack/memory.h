// Where repacked tensors live. Each has an address from the start, so that it can be cut into rows
// like a mapped one, but takes memory only while it loads. Reading it at another time is a fault.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "weights/model_files.h"

namespace tessera::repack {

// Writes one row in the tensor's new type. Any number of threads may call it.
using RowWriter = std::function<void(int64_t row, uint8_t* out)>;

class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  // Sets the `data` of a tensor that has its `bytes`.
  void reserve(StoredTensor& tensor, RowWriter write);
  // Writes the tensor that holds `address`, if one does. `pool` may be null.
  void fill(const uint8_t* address, cpu::ThreadPool* pool);
  void release();  // All that was filled.

 private:
  struct Region {
    uint8_t* data;
    size_t bytes;
    int64_t rows;
    RowWriter write;
    bool filled = false;
  };

  std::map<const uint8_t*, Region> regions_;  // By their ends.
  std::vector<Region*> filled_;
};

}  // namespace tessera::repack
