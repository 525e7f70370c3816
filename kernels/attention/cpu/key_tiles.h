// What a tile of queries attends to, kPageTokens keys at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>

#include "kernels/device/cpu/kernel_set.h"

namespace tessera::cpu {

// Every softmax starts from one score without a value. Where there is no sink it is this, which
// any key outweighs entirely, so that a query without keys gives zero and not NaN.
inline constexpr float kNoSink = std::numeric_limits<float>::lowest();

inline float sink_of(const AttentionOptions& options, size_t head) {
  return options.sinks != nullptr ? std::max(options.sinks[head], kNoSink) : kNoSink;
}

inline bool selects(const AttentionOptions& options) {
  return options.selected.cache.keys != nullptr;
}

// With a selection, each token has keys of its own.
inline std::span<const QueryTile> query_tiles(const AttentionArgs& args) {
  return selects(args.options) ? args.batch.rows() : args.batch.tiles();
}

// Consecutive slots of one page.
struct KeyTile {
  CachePage page;
  size_t first_slot = 0;
  int keys = 0;
  int position = 0;  // Of its first key.
  int window = 0;
  bool bidirectional = false;

  // A token sees the keys in [begin_for(), end_for()).
  int begin_for(int token) const {
    return std::clamp(first_key(token, window) - position, 0, keys);
  }
  int end_for(int token) const {
    return bidirectional ? keys : std::clamp(token + 1 - position, 0, keys);
  }
};

// The key tiles of one query tile and KV head: the visible pages, then the selected rows.
class KeyTiles {
 public:
  static size_t scratch_floats(size_t head_size) { return kPageTokens * head_size; }

  KeyTiles(const AttentionArgs& args, const QueryTile& queries, int kv_head);

  int count() const { return pages_ + ceil_div(selected_, kPageTokens); }
  // Selected rows are gathered into `scratch`.
  KeyTile load(int index, Context& context, float* scratch) const;

 private:
  CacheBlock gather(void* array, int first, int count, float* to) const;

  const AttentionArgs& args_;
  const QueryTile& queries_;
  int kv_head_;
  int pages_;
  int selected_ = 0;
};

}  // namespace tessera::cpu
