// The tensors of Qwen3.5 and its successors, grouped as the ops take them.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "models/layers/moe.h"
#include "models/loading/weight_set.h"
#include "models/qwen35/config.h"
#include "models/step/step.h"

namespace tessera::qwen35 {

struct DeltaWeights {
  Columns qkv, z, alpha, beta;
  const VectorWeight* conv = nullptr;
  const VectorWeight* decay_rate = nullptr;
  const VectorWeight* decay_bias = nullptr;
  NormWeight norm;
};

struct AttentionWeights {
  Columns gates, qkv;
  HeadWeights heads;
  Columns index_queries, index_key;  // These and their norms, if the model has an indexer.
  NormWeight index_query_norm, index_key_norm;
};

// The token-mixing sublayer: DeltaNet or attention.
struct SequenceWeights {
  const MatrixWeight* in = nullptr;  // Every projection of its input.
  int in_width = 0;
  std::variant<DeltaWeights, AttentionWeights> between;
  const MatrixWeight* out = nullptr;
};

struct FeedForwardWeights {
  const MatrixWeight* gate_up = nullptr;  // In an MoE layer, these are the shared expert's.
  const MatrixWeight* down = nullptr;
  const MatrixWeight* shared_gate = nullptr;
  std::optional<Moe> routed;
};

// Reads what the families have in common, and knows how each format spells and shapes a tensor.
class Reader {
 public:
  Reader(const Settings& settings, const Config& config, WeightSet& weights);

  // Called in the order of the model's layers.
  const MatrixWeight* embedding();
  void begin_layer(int index);
  // In place of begin_layer(): the names that follow are those of the MTP head's layer.
  void begin_mtp_layer();
  SequenceWeights sequence();
  FeedForwardWeights feed_forward();
  const MatrixWeight* output(const MatrixWeight& embedding);

  int vocab() const { return weights_.rows_of(embedding_name()); }
  Name global(const std::string& gguf, const std::string& safetensors) const;
  Name name(const std::string& gguf, const std::string& safetensors) const;      // In the layer.
  Name mtp_name(const std::string& gguf, const std::string& safetensors) const;  // Around it.
  Name mtp_weight(const std::string& gguf, const std::string& safetensors) const;
  Name weight(const std::string& gguf, const std::string& safetensors) const;

  NormWeight norm(const Name& name, int size, int streams = 1);
  std::vector<float> read_convolution(const Name& name, int channels, int taps);

 private:
  struct Stack;
  using Shape = std::vector<int64_t>;

  Name embedding_name() const { return global("token_embd.weight", "embed_tokens.weight"); }
  Shape shape_among(const Name& name, std::initializer_list<Shape> shapes) const;
  using Rows = std::vector<HostMatrix>;  // The parts of one projection.
  std::vector<Rows> by_key_head(const Name& name, const std::vector<int>& sizes);
  std::vector<Rows> separately(const std::vector<Part>& parts, const Name& merged);
  std::vector<Columns> own_value_heads(int size) const;  // If each is `size` wide.
  DeltaWeights delta(Stack& in);
  AttentionWeights attention(Stack& in);
  void add_indexer(const BlockIndexer& indexer, Stack& in, AttentionWeights& w);

  const Settings& settings_;
  const Config& config_;
  WeightSet& weights_;
  bool gguf_;
  std::string root_;
  std::string mtp_root_;
  Name layer_;  // The start of its names.
  bool recurrent_ = false;
};

}  // namespace tessera::qwen35
