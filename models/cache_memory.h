// The device memory behind the cache's pages and blocks, and each layer's share of it.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/device.h"
#include "models/load.h"
#include "models/model_shape.h"
#include "models/placement.h"

namespace tessera {

// One unit of each pool, over all layers.
struct CacheBytes {
  size_t page = 0;
  size_t window_page = 0;
  size_t state = 0;
};

// Throws if the cache's types cannot hold the model's heads.
CacheBytes cache_bytes(const ModelShape& shape, const RunnerOptions& options = {});

struct PoolSizes {
  int pages = 0;
  int window_pages = 0;
  int states = 0;
};

struct LayerCache {
  KvLayer keys;
  std::vector<KvLayer> compressed;
  StateLayer state;
};

class CacheMemory {
 public:
  CacheMemory(const Placement& placement, const ModelShape& shape, const RunnerOptions& options,
              PoolSizes sizes);

  const LayerCache& layer(int index) const { return layers_[index]; }

  void copy_state(int to, int from) const;  // Enqueued, for every layer.

 private:
  // One device's part of every block of state.
  struct StatePart {
    Device* device = nullptr;
    std::byte* blocks = nullptr;
    size_t stride = 0;
  };

  std::byte* allocate(Device& device, size_t bytes);
  void allocate_state(Device& device, const ModelShape& shape, int first, int end, int blocks);

  std::vector<Buffer> buffers_;
  std::vector<LayerCache> layers_;
  std::vector<StatePart> state_;
};

}  // namespace tessera
