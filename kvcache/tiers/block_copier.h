// What the cache's tiers need of the devices: copies of blocks that run beside the steps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kvcache/block.h"

namespace tessera {

struct BlockCopy {
  Block block;
  Chunks chunks;
};

enum class CopyDirection : uint8_t { kToHost, kToDevice };

using Ticket = uint64_t;  // The calls of BlockCopier::copy() count from 1.

// The thread that launches steps uses it.
class BlockCopier {
 public:
  virtual ~BlockCopier() = default;

  virtual const BlockSizes& sizes() const = 0;
  virtual std::string layout() const = 0;  // Differs if the order of a block's bytes does.

  virtual size_t spare_memory() const = 0;  // On the host.
  // Memory for chunks, from any thread. Throws std::runtime_error if the host has none to spare.
  virtual std::shared_ptr<void> allocate(size_t bytes) = 0;

  // The copies follow all steps that have been launched, and all earlier copies.
  virtual void copy(CopyDirection direction, std::vector<BlockCopy> copies) = 0;
  virtual void order_steps_after(Ticket ticket) = 0;  // Those launched from now on.
  virtual bool done(Ticket ticket) = 0;
  virtual void wait(Ticket ticket) = 0;
};

}  // namespace tessera
