#include "models/step/cache_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>

namespace tessera {
namespace {

constexpr size_t kAlignment = 256;

size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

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

size_t state_bytes(const LayerShape& layer) { return aligned(layer.state_bytes); }

// One page of the keys and values that a layer owns.
struct KvPage {
  bool windowed = false;
  TensorType key_type = TensorType::F16;
  TensorType value_type = TensorType::F16;
  size_t key_bytes = 0;
  size_t value_bytes = 0;
};

KvPage kv_page(const ModelShape& shape, const LayerShape& layer, CacheTypes types) {
  if (!layer.owns_keys()) return {};
  const HeadShape heads = shape.attention[*layer.attention];
  const bool windowed = heads.window > 0;
  if (layer.values_are_keys)
    return {.windowed = windowed, .key_bytes = page_bytes(heads, TensorType::F16)};
  if (shape.pooler.bidirectional) types = {TensorType::F16, TensorType::F16};
  return {windowed, types.keys, types.values, page_bytes(heads, types.keys),
          page_bytes(heads, types.values)};
}

}  // namespace

CacheBytes& CacheBytes::operator+=(const CacheBytes& other) {
  return *this = {page + other.page, window_page + other.window_page, state + other.state,
                  draft_log + other.draft_log, draft_state + other.draft_state};
}

bool drafts_on_copy(const ModelShape& drafter) {
  return !drafter.reads_hidden && std::ranges::any_of(drafter.layers, &LayerShape::state_bytes);
}

CacheBytes cache_bytes(const ModelShape& shape, CacheTypes types,
                       std::optional<LayerRange> layers) {
  const auto [first, end] = layers.value_or(LayerRange{0, shape.layer_count()});
  CacheBytes bytes;
  for (const LayerShape& layer : std::span(shape.layers).first(end).subspan(first)) {
    const KvPage page = kv_page(shape, layer, types);
    (page.windowed ? bytes.window_page : bytes.page) += page.key_bytes + page.value_bytes;
    for (const CompressedShape rows : layer.compressed) bytes.page += page_bytes(rows);
    bytes.state += state_bytes(layer);
    bytes.draft_log += layer.log_bytes;
  }
  if (shape.drafter == nullptr || first == end || end < shape.layer_count()) return bytes;
  const CacheBytes drafter = cache_bytes(*shape.drafter, types);
  bytes.draft_state = drafts_on_copy(*shape.drafter) ? drafter.state : 0;
  return bytes += drafter;
}

CacheMemory::CacheMemory(Device& device, const ModelShape& shape, LayerRange layers,
                         CacheTypes types, PoolSizes sizes)
    : device_(device), layers_(shape.layers.size()) {
  allocate_pages(shape, layers, types, sizes);
  allocate_state(shape, layers, sizes.states);
  allocate_logs(shape, layers, sizes);
}

void CacheMemory::allocate_pages(const ModelShape& shape, LayerRange layers, CacheTypes types,
                                 PoolSizes sizes) {
  const auto pages_of = [&](BlockKind kind) {
    return kind == BlockKind::kPage ? sizes.pages : sizes.window_pages;
  };
  // For each region, the pointers to its rows.
  std::map<std::pair<BlockKind, size_t>, std::vector<void**>> parts;
  for (int index = layers.first; index < layers.end; ++index) {
    const LayerShape& layer = shape.layers[index];
    LayerCache& own = layers_[index];
    if (layer.owns_keys()) {
      const KvPage page = kv_page(shape, layer, types);
      const BlockKind kind = page.windowed ? BlockKind::kWindowPage : BlockKind::kPage;
      own.keys = {nullptr, nullptr, pages_of(kind), page.key_type, page.value_type};
      parts[{kind, page.key_bytes}].push_back(&own.keys.keys);
      if (!layer.values_are_keys) parts[{kind, page.value_bytes}].push_back(&own.keys.values);
    }
    own.compressed.assign(layer.compressed.size(), {nullptr, nullptr, sizes.pages});
    for (size_t i = 0; i < layer.compressed.size(); ++i)
      parts[{BlockKind::kPage, page_bytes(layer.compressed[i])}].push_back(&own.compressed[i].keys);
  }
  for (const auto& [region, rows] : parts) {
    const auto [kind, bytes] = region;
    const size_t pitch = aligned(bytes * pages_of(kind));
    std::byte* const data = allocate(pitch * rows.size());
    regions_.push_back({kind, bytes, rows.size(), pitch, data});
    for (size_t row = 0; row < rows.size(); ++row) *rows[row] = data + row * pitch;
  }
  for (int index = layers.first; index < layers.end; ++index) {
    const LayerShape& layer = shape.layers[index];
    LayerCache& own = layers_[index];
    if (layer.values_are_keys) own.keys.values = own.keys.keys;
    if (layer.reads_layer) own.keys = layers_[*layer.reads_layer].keys;
    for (KvLayer& rows : own.compressed) rows.values = rows.keys;
  }
}

std::byte* CacheMemory::allocate(size_t bytes) {
  return static_cast<std::byte*>(buffers_.emplace_back(device_.allocate(bytes)).get());
}

void CacheMemory::allocate_state(const ModelShape& shape, LayerRange layers, int state_slots) {
  for (int index = layers.first; index < layers.end; ++index)
    state_stride_ += state_bytes(shape.layers[index]);
  if (state_stride_ == 0) return;
  std::byte* next = state_ = allocate(state_stride_ * state_slots);
  regions_.push_back({BlockKind::kState, state_stride_, 1, state_stride_ * state_slots, state_});
  for (int index = layers.first; index < layers.end; ++index) {
    layers_[index].state = {next, state_stride_};
    next += state_bytes(shape.layers[index]);
  }
}

void CacheMemory::allocate_logs(const ModelShape& shape, LayerRange layers, PoolSizes sizes) {
  for (int index = layers.first; index < layers.end; ++index) {
    StateLayer& state = layers_[index].state;
    state.log_stride = shape.layers[index].log_bytes * sizes.drafts;
    if (state.log_stride > 0) state.log = allocate(state.log_stride * sizes.logs);
  }
}

void CacheMemory::copy_state(int to, int from) const {
  if (state_ != nullptr)
    device_.copy(state_ + to * state_stride_, state_ + from * state_stride_, state_stride_);
}

}  // namespace tessera
