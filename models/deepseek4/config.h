// DeepSeek-V4's settings, from any of its GGUF dialects or from config.json.
#pragma once

#include <vector>

#include "kernels/moe/ops.h"
#include "models/loading/settings.h"
#include "models/loading/weight_set.h"

namespace tessera::deepseek4 {

struct LayerKind {
  int ratio = 0;         // Tokens for each compressed row; 0 if the layer has only its window.
  bool indexed = false;  // Its rows overlap, and an indexer chooses among them.
  bool hashed = false;   // Its experts are chosen by token id, from a table (hash routing).
};

struct Config {
  int hidden_size = 0;
  int context = 0;
  float eps = 0;
  std::vector<LayerKind> layers;
  int stored_layers = 0;  // Including the layers of multi-token prediction, which only draft.

  int sinkhorn_iterations = 0;
  float gate_eps = 0;

  HeadShape heads;
  int latent_width = 0;
  int output_groups = 0;
  int output_rank = 0;  // Of one group.
  Columns own_groups;   // Those of this rank.
  int index_heads = 0;
  int index_top = 0;
  std::vector<float> plain_frequencies;       // RoPE, for layers that have only their window,
  std::vector<float> compressed_frequencies;  // and for everything in the others.

  ExpertShape experts;
  int shared_hidden = 0;
  float expert_scale = 1;
  bool renormalise = true;
  Activation routed_activation, shared_activation;

  Columns own_heads() const { return own_groups.times(heads.heads / output_groups); }
  int query_width() const { return heads.heads * heads.size; }
  int low_rank_width() const { return output_groups * output_rank; }
};

// `weights` shows which layers the file really has.
Config read_config(const Settings& settings, const WeightSet& weights);

}  // namespace tessera::deepseek4
