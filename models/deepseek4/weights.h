// DeepSeek-V4's tensors, grouped as its ops take them.
#pragma once

#include <optional>
#include <vector>

#include "kernels/hyper_connections/ops.h"
#include "kernels/sparse_attention/compressor_ops.h"
#include "models/deepseek4/config.h"
#include "models/drafters/stream_input.h"
#include "models/layers/moe.h"
#include "models/loading/weight_set.h"

namespace tessera::deepseek4 {

struct MixerWeights {
  const VectorWeight* projection = nullptr;
  const VectorWeight* base = nullptr;
  const VectorWeight* scale = nullptr;
  NormWeight norm;  // Of the sublayer's input.
};

struct CompressorWeights {
  Compressor shape;  // Without its weights.
  Columns values, gates;
  const VectorWeight* bias = nullptr;
  NormWeight norm;
  size_t state_offset = 0;
};

struct AttentionWeights {
  const MatrixWeight* in = nullptr;  // Every projection of the layer's input.
  Columns latent, row, index_weights;
  NormWeight latent_norm, row_norm;
  // None, the one for attention's keys, or that one and the indexer's.
  std::vector<CompressorWeights> compressors;
  const VectorWeight* frequencies = nullptr;

  const MatrixWeight* queries = nullptr;  // Both projections of the latent.
  Columns heads, index_heads;
  const VectorWeight* sinks = nullptr;
  const MatrixWeight* grouped_out = nullptr;
  const MatrixWeight* out = nullptr;

  int in_width = 0;
  size_t state_bytes = 0;
};

struct FeedForwardWeights {
  Moe routed;
  const MatrixWeight* shared_gate_up = nullptr;
  const MatrixWeight* shared_down = nullptr;
};

struct Layer {
  MixerWeights attention_mixer;
  AttentionWeights attention;
  MixerWeights ffn_mixer;
  FeedForwardWeights ffn;
};

struct Weights {
  int vocab = 0;
  const MatrixWeight* embedding = nullptr;
  const VectorWeight* plain_frequencies = nullptr;
  const VectorWeight* compressed_frequencies = nullptr;
  std::vector<Layer> layers;
  MixerWeights head_mixer;
  const MatrixWeight* output = nullptr;
};

Weights read_weights(const Config& config, WeightSet& weights);

struct MtpWeights {
  Weights model;  // Of one layer.
  StreamInput::Weights input;
};

// Nothing if the files hold no MTP head.
std::optional<MtpWeights> read_mtp_weights(const Config& config, WeightSet& weights,
                                           const Weights& target);

}  // namespace tessera::deepseek4
