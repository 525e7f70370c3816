// The memory and cores that this process may use, inside a container too.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

#include "kernels/device/device.h"

namespace tessera::cpu {

// Reads /proc and /sys below `root`.
class Host {
 public:
  explicit Host(std::filesystem::path root = "/") : root_(std::move(root)) {}

  std::string processor() const;
  int cores() const;
  size_t total_memory() const;
  size_t free_memory() const;  // Counts cached files, which the system can drop, as free.

 private:
  std::filesystem::path root_;
};

// Zeroed memory, which costs nothing until it is touched.
Buffer allocate_lazily(size_t bytes);

// The same for memory that will be filled at once and read in long runs: huge pages, if possible.
Buffer allocate_dense(size_t bytes);

}  // namespace tessera::cpu
