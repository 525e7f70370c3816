// The device memory behind the KV cache's pages and the state slots, and each layer's share of it.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "kernels/device/block_kind.h"
#include "kernels/device/device.h"
#include "models/model_shape.h"
#include "models/placement.h"

namespace tessera {

struct CacheTypes {
  TensorType keys = TensorType::F16;
  TensorType values = TensorType::F16;
};

// The bytes of one page, one window page, one state slot and the log of one draft, summed over some
// layers.
struct CacheBytes {
  size_t page = 0;
  size_t window_page = 0;
  size_t state = 0;
  size_t draft_log = 0;
  size_t draft_state = 0;  // Of the drafter: see drafts_on_copy().

  CacheBytes& operator+=(const CacheBytes& other);
};

// Drafting would advance a draft model's recurrent state, so it runs on a copy for each slot.
bool drafts_on_copy(const ModelShape& drafter);

// By default, of all layers. The last comes with the drafter's. Throws if the cache's types cannot
// hold the model's heads.
CacheBytes cache_bytes(const ModelShape& shape, CacheTypes types = {},
                       std::optional<LayerRange> layers = {});

struct PoolSizes {
  int pages = 0;
  int window_pages = 0;
  int states = 0;
  int logs = 0;    // One for each slot,
  int drafts = 0;  // of so many drafts.
};

struct LayerCache {
  KvLayer keys;
  std::vector<KvLayer> compressed;
  StateLayer state;
};

// The parts of all blocks of a kind that have the same size, such as each layer's keys and values.
// Part r of block b lies at data + r * pitch + b * bytes, so one strided copy moves them all.
struct BlockRegion {
  BlockKind kind = BlockKind::kPage;
  size_t bytes = 0;
  size_t rows = 0;
  size_t pitch = 0;
  std::byte* data = nullptr;
};

// The KV cache and recurrent state of the layers on one device.
class CacheMemory {
 public:
  CacheMemory(Device& device, const ModelShape& shape, LayerRange layers, CacheTypes types,
              PoolSizes sizes);

  const LayerCache& layer(int index) const { return layers_[index]; }
  const std::vector<BlockRegion>& regions() const { return regions_; }

  void copy_state(int to, int from) const;  // Between state slots, for every layer. Enqueued.

 private:
  std::byte* allocate(size_t bytes);
  void allocate_pages(const ModelShape& shape, LayerRange layers, CacheTypes types,
                      PoolSizes sizes);
  void allocate_state(const ModelShape& shape, LayerRange layers, int state_slots);
  void allocate_logs(const ModelShape& shape, LayerRange layers, PoolSizes sizes);

  Device& device_;
  std::vector<Buffer> buffers_;
  std::vector<LayerCache> layers_;
  std::vector<BlockRegion> regions_;
  std::byte* state_ = nullptr;
  size_t state_stride_ = 0;
};

}  // namespace tessera
