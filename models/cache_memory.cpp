#include "models/cache_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace tessera {
namespace {

constexpr size_t kStateAlignment = 256;

size_t page_bytes(HeadShape heads, TensorType type) {
  if (const TypeTraits traits = traits_of(type); heads.size % traits.block_weights != 0)
    throw std::runtime_error(
        fmt::format("a {} cache needs a head size that is a multiple of {}, and this model's is "
                    "{}; use -ctk f16 -ctv f16",
                    traits.name, traits.block_weights, heads.size));
  return static_cast<size_t>(heads.kv_heads) * cache_block_bytes(type, heads.size);
}

size_t page_bytes(CompressedShape rows) {
  return sizeof(uint16_t) * page_rows(rows.ratio) * rows.width;
}

size_t state_bytes(const LayerShape& layer) {
  return (layer.state_bytes + kStateAlignment - 1) / kStateAlignment * kStateAlignment;
}

// One page of the keys and values that a layer owns.
struct KvPage {
  bool windowed = false;
  TensorType key_type = TensorType::F16;
  TensorType value_type = TensorType::F16;
  size_t key_bytes = 0;
  size_t value_bytes = 0;
};

KvPage kv_page(const ModelShape& shape, const LayerShape& layer, const RunnerOptions& options) {
  if (!layer.attention || layer.reads_layer) return {};
  const HeadShape heads = shape.attention[*layer.attention];
  const bool windowed = heads.window > 0;
  if (layer.values_are_keys)
    return {.windowed = windowed, .key_bytes = page_bytes(heads, TensorType::F16)};
  return {windowed, options.key_type, options.value_type, page_bytes(heads, options.key_type),
          page_bytes(heads, options.value_type)};
}

}  // namespace

CacheBytes cache_bytes(const ModelShape& shape, const RunnerOptions& options) {
  CacheBytes bytes;
  for (const LayerShape& layer : shape.layers) {
    const KvPage page = kv_page(shape, layer, options);
    (page.windowed ? bytes.window_page : bytes.page) += page.key_bytes + page.value_bytes;
    for (const CompressedShape rows : layer.compressed) bytes.page += page_bytes(rows);
    bytes.state += state_bytes(layer);
  }
  return bytes;
}

CacheMemory::CacheMemory(const Placement& placement, const ModelShape& shape,
                         const RunnerOptions& options, PoolSizes sizes)
    : layers_(shape.layers.size()) {
  for (int index = 0; index < shape.layer_count(); ++index) {
    const LayerShape& layer = shape.layers[index];
    Device& device = placement.device_of(index);
    if (layer.reads_layer) layers_[index].keys = layers_[*layer.reads_layer].keys;
    if (layer.owns_keys()) {
      const KvPage page = kv_page(shape, layer, options);
      const int pages = page.windowed ? sizes.window_pages : sizes.pages;
      std::byte* keys = allocate(device, (page.key_bytes + page.value_bytes) * pages);
      std::byte* values = layer.values_are_keys ? keys : keys + page.key_bytes * pages;
      layers_[index].keys = {keys, values, pages, page.key_type, page.value_type};
    }
    for (const CompressedShape rows : layer.compressed) {
      std::byte* keys = allocate(device, page_bytes(rows) * sizes.pages);
      layers_[index].compressed.push_back({keys, keys, sizes.pages});
    }
  }
  int first = 0;
  for (const Placement::Row& row : placement.rows) {
    const int end = std::min(row.end_layer, shape.layer_count());
    allocate_state(*row.device, shape, first, end, sizes.states);
    first = end;
  }
}

std::byte* CacheMemory::allocate(Device& device, size_t bytes) {
  return static_cast<std::byte*>(buffers_.emplace_back(device.allocate(bytes)).get());
}

void CacheMemory::allocate_state(Device& device, const ModelShape& shape, int first, int end,
                                 int blocks) {
  size_t stride = 0;
  for (int index = first; index < end; ++index) stride += state_bytes(shape.layers[index]);
  if (stride == 0) return;
  std::byte* next = allocate(device, stride * blocks);
  state_.push_back({&device, next, stride});
  for (int index = first; index < end; ++index) {
    layers_[index].state = {next, stride};
    next += state_bytes(shape.layers[index]);
  }
}

void CacheMemory::copy_state(int to, int from) const {
  for (const auto& [device, blocks, stride] : state_)
    device->copy(blocks + to * stride, blocks + from * stride, stride);
}

}  // namespace tessera
