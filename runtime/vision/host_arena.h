// Host memory that is allocated once, as pinning it takes longer than encoding an image.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <utility>

#include "kernels/device/device.h"

namespace tessera {

// One thread uses it, but any may drop a buffer.
class HostArena {
 public:
  HostArena(Buffer memory, size_t bytes) : memory_(std::move(memory)), bytes_(bytes) {}

  // The first gap that is large enough, or null.
  Buffer try_allocate(size_t bytes) {
    std::erase_if(used_, [](const auto& entry) { return entry.second.buffer.expired(); });
    size_t start = 0;
    for (const auto& [offset, piece] : used_) {
      if (start + bytes <= offset) break;
      start = (offset + piece.bytes + kAlignment - 1) / kAlignment * kAlignment;
    }
    if (start + bytes > bytes_) return nullptr;
    Buffer buffer(static_cast<std::byte*>(memory_.get()) + start, [whole = memory_](void*) {});
    used_[start] = {bytes, buffer};
    return buffer;
  }

 private:
  static constexpr size_t kAlignment = 256;

  struct Piece {
    size_t bytes = 0;
    std::weak_ptr<void> buffer;
  };

  Buffer memory_;
  size_t bytes_;
  std::map<size_t, Piece> used_;  // By offset.
};

}  // namespace tessera
