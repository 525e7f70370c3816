// Paged attention on a GPU: what the kernels of every vendor take, and where they find it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/attention/cache_format.h"
#include "kernels/attention/gpu/batch_view.h"
#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/device/host_device.h"
#include "kernels/device/types.h"

namespace tessera::gpu {

// A partial result: the unnormalised output, the largest score (base 2) and the sum of weights.
constexpr int partial_floats(int head_size) { return head_size + 4; }

// A list of selected keys is not split finer than this.
inline constexpr int kMinSplitKeys = 32;

// What RopeCacheOp makes queries, keys and values from.
struct Rotation {
  Slice qkv;
  HeadTransform transform;
};

struct Attention {
  BatchView batch;
  HalfRows queries;
  KvLayer cache;
  HalfRows out;
  AttentionOptions options;
  float log2_scale = 0;  // The scale of the scores, times log2(e).
  unsigned long long* key_tiles_loaded = nullptr;
  int token_splits = 0;  // With a selection, in decode: splits of each split-KV tile.
  // Fused RoPE. If it has data, every span is one token, and the MMA split-KV kernel does
  // RopeCacheOp's work first.
  Rotation rotation;

  constexpr bool selects() const { return options.selected.cache.keys != nullptr; }
  // With a selection: how many tiles there are, if each has up to so many heads of one token.
  constexpr int token_tiles(int heads) const {
    return queries.rows * ceil_div(batch.group(), heads);
  }

  constexpr int token(const QueryTile& tile, int query) const {
    return (tile.first_query + query) / batch.group();
  }
  constexpr int position(const QueryTile& tile, int query) const {
    return tile.span_position + token(tile, query);
  }

  constexpr int head_index(const QueryTile& tile, int kv_head, int query) const {
    return kv_head * batch.group() + (tile.first_query + query) % batch.group();
  }

  // Where one query's head starts in `queries`, or with its value_size() in `out`.
  constexpr uint16_t* head(const HalfRows& rows, const QueryTile& tile, int kv_head, int query,
                           int size) const {
    return rows.row(tile.span_row + token(tile, query)) + head_index(tile, kv_head, query) * size;
  }
  constexpr uint16_t* head(const HalfRows& rows, const QueryTile& tile, int kv_head,
                           int query) const {
    return head(rows, tile, kv_head, query, batch.shape.size);
  }

  // Outputs are averages of f16 values, so they need no scaling.
  constexpr void set_row_scale(const QueryTile& tile, int kv_head, int query) const {
    if (kv_head == 0 && (tile.first_query + query) % batch.group() == 0)
      out.row_scales[tile.span_row + token(tile, query)] = 1;
  }

  constexpr float* partial(int split, int kv_head, int query) const {
    const size_t index =
        (static_cast<size_t>(split) * batch.shape.kv_heads + kv_head) * batch.split_kv_queries +
        query;
    return batch.partial + index * partial_floats(batch.shape.size);
  }

  // Where a query of split number `split`, which is `tile`, leaves its result.
  constexpr float* partial(const QueryTile& tile, int split, int kv_head, int query) const {
    if (!batch.packs_rows()) return partial(split, kv_head, query);
    const int rows_ahead = token(tile, query) - tile.first_query / kSplitKvQueries;
    return partial(split + rows_ahead * batch.splits_at(tile.span_position), kv_head,
                   (tile.first_query + query) % batch.group());
  }

  // For a Trace, in which a split's load counts for each row whose queries start in it.
  constexpr int rows_in_split(const QueryTile& tile) const {
    if (!batch.packs_rows()) return 1;
    return ceil_div(tile.first_query + tile.queries, batch.group()) -
           ceil_div(tile.first_query, batch.group());
  }
};

// One KV head's keys or values in one page; see KvLayer.
struct CacheBlock {
  uint8_t* data;
  TensorType type;
  int size;

  constexpr CacheBlock(const KvLayer& cache, bool values, HeadShape shape, int page, int kv_head,
                       int rows = kPageTokens)
      : data(static_cast<uint8_t*>(values ? cache.values : cache.keys)),
        type(values ? cache.value_type : cache.key_type),
        size(shape.size) {
    data += (static_cast<size_t>(page) * shape.kv_heads + kv_head) * (bytes() / kPageTokens * rows);
  }

  constexpr int bytes() const { return cache_block_bytes(type, size); }

  // By index = slot * size + column.
  TESSERA_HOST_DEVICE uint16_t* halves(int index) const {
    return reinterpret_cast<uint16_t*>(data) + index;
  }
  TESSERA_HOST_DEVICE int8_t* codes(int index) const {
    return reinterpret_cast<int8_t*>(data) + value_offset(type, index);
  }
  TESSERA_HOST_DEVICE uint16_t* scale(unsigned index) const {
    return reinterpret_cast<uint16_t*>(data + scale_offset(type, size, index));
  }
};

// The MMA kernels compute in f16.
constexpr bool needs_conversion(const KvLayer& cache) {
  return cache.key_type != TensorType::F16 || cache.value_type != TensorType::F16;
}

// Stands in for the largest score while there is none. Unlike -infinity, it can be subtracted.
inline constexpr float kNoScore = -1e30F;

// Whether a selection's rows are as the fast kernels take them: f16, and key and value at once.
constexpr bool selects_shared_rows(const Attention& a) {
  const auto shared = [](const KvLayer& cache) {
    return cache.keys == cache.values && !needs_conversion(cache);
  };
  return a.batch.shape.size == 512 && shared(a.options.selected.cache) &&
         (a.batch.shape.window == 0 || shared(a.cache));
}

constexpr bool has_head_size(int size) {
  return size == 64 || size == 128 || size == 256 || size == 512 || size == kLatentKeySize;
}

template <class Visit>
void with_head_size(int size, Visit visit) {
  if (size == 64) return visit(std::integral_constant<int, 64>{});
  if (size == 128) return visit(std::integral_constant<int, 128>{});
  if (size == 256) return visit(std::integral_constant<int, 256>{});
  return visit(std::integral_constant<int, 512>{});
}

// The same, for kernels that also take latent keys.
template <class Visit>
void with_key_size(int size, Visit visit) {
  if (size == kLatentKeySize) return visit(std::integral_constant<int, kLatentKeySize>{});
  with_head_size(size, visit);
}

// Merges the splits' partial results into the split-KV tiles' outputs.
void merge_splits(Stream& stream, const Attention& attention);

struct KernelSet;

// Runs the set's kernels that the batch and the options call for.
void attend(Stream& stream, const KernelSet& kernels, const Attention& attention);

void rotate_and_cache(Stream& stream, const Rotation& rotation, const BatchView& batch,
                      KvLayer cache, const HalfRows& queries);

}  // namespace tessera::gpu
