// The settings of Qwen3.5 and its successors, from GGUF or from config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/linear_attention/ops.h"
#include "kernels/moe/ops.h"
#include "kernels/sparse_attention/block_ops.h"
#include "models/layers/rope.h"
#include "models/loading/settings.h"
#include "models/loading/weight_set.h"

namespace tessera::qwen35 {

enum class Variant : uint8_t { kDense, kExperts, kNext, kFlashNext };

struct NgramConfig {
  std::vector<int> layers;  // Those that add n-grams.
  int longest = 0;          // In tokens. The shortest has two.
  int heads_each = 0;       // For each length.
  int head_size = 0;
  int taps = 0;
  Token boundary = 0;  // No n-gram reaches back past it, and it stands in for what they lack.

  int heads() const { return (longest - 1) * heads_each; }
};

struct Config {
  int hidden_size = 0;
  float eps = 0;
  std::vector<bool> recurrent;  // For each layer: Gated DeltaNet, or else attention.
  int stored_layers = 0;        // Including the layers of multi-token prediction, which only draft.

  DeltaNet delta;  // This rank's heads. It has no weights, and nor has the indexer.
  DeltaShape stored_delta;
  Columns key_heads;  // Which of those `delta` has.
  HeadShape heads;
  HeadShard head_shard;
  Rope rope;

  int intermediate_size = 0;  // Of the dense FFN, or of the shared expert.
  std::optional<ExpertShape> experts;
  bool renormalise = true;

  // Flash-Next's.
  int mixer_rank = 0;
  std::optional<BlockIndexer> indexer;
  NgramConfig ngrams;

  int layers() const { return static_cast<int>(recurrent.size()); }
  int query_width() const { return heads.heads * heads.size; }
  int key_width() const { return heads.kv_heads * heads.size; }
  int rotated() const { return 2 * static_cast<int>(rope.frequencies.size()); }
};

// `weights` shows which layers the file really has.
Config read_config(const Settings& settings, const WeightSet& weights, Variant variant);

}  // namespace tessera::qwen35
