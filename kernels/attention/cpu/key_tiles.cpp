#include "kernels/attention/cpu/key_tiles.h"

#include <cstring>

namespace tessera::cpu {
namespace {

void copy_head(const CacheBlock& from, size_t source, const CacheBlock& to, size_t target,
               size_t size) {
  std::memcpy(to.codes(target), from.codes(source), value_offset(from.type(), size));
  if (has_scales(from.type()))
    std::memcpy(to.scale(target), from.scale(source), size / kGroupSize * sizeof(uint16_t));
}

}  // namespace

KeyTiles::KeyTiles(const AttentionArgs& args, const QueryTile& queries, int kv_head)
    : args_(args), queries_(queries), kv_head_(kv_head), pages_(queries.visible_pages()) {
  if (!selects(args.options)) return;
  const SelectedKeys& selected = args.options.selected;
  selected_ =
      selected.rows != nullptr ? selected.counts[queries.row] : queries.end() / selected.ratio;
  if (queries.window == 0) pages_ = 0;
}

KeyTile KeyTiles::load(int index, Context& context, float* scratch) const {
  if (index < pages_) {
    if (!selects(args_.options)) context.loaded_key_tile();
    const int page = queries_.first_page() + index;
    const int slot = queries_.first_slot(page);
    return {args_.batch.find(args_.cache, queries_, page, kv_head_),
            static_cast<size_t>(slot),
            queries_.end_slot(page) - slot,
            page * kPageTokens + slot,
            queries_.window,
            queries_.sees_to > 0};
  }
  const KvLayer& cache = args_.options.selected.cache;
  const int first = (index - pages_) * kPageTokens;
  const int count = std::min(kPageTokens, selected_ - first);
  const CacheBlock keys = gather(cache.keys, first, count, scratch);
  scratch += scratch_floats(args_.batch.shape().size) / 2;
  // Selected rows are presented as the sequence's first keys, so the causal mask hides none.
  return {.page = {keys,
                   cache.values == cache.keys ? keys : gather(cache.values, first, count, scratch)},
          .keys = count};
}

CacheBlock KeyTiles::gather(void* array, int first, int count, float* to) const {
  const SelectedKeys& selected = args_.options.selected;
  const HeadShape& shape = args_.batch.shape();
  const size_t size = shape.size;
  const size_t list = static_cast<size_t>(queries_.row) * selected.capacity;
  const KvLayer& cache = selected.cache;
  const TensorType type = array == cache.keys ? cache.key_type : cache.value_type;
  const CacheBlock gathered(to, type, shape.size, 0);
  for (int i = 0; i < count; ++i) {
    const int row = selected.rows != nullptr ? selected.rows[list + first + i] : first + i;
    const size_t page = queries_.span->pages[page_of_row(row, selected.ratio)];
    const size_t slot = (page * shape.kv_heads + kv_head_) * page_rows(selected.ratio) +
                        slot_of_row(row, selected.ratio);
    const CacheBlock block(array, type, shape.size, slot / kPageTokens);
    copy_head(block, slot % kPageTokens * size, gathered, i * size, size);
  }
  return gathered;
}

}  // namespace tessera::cpu
