// Gemma 4's settings and weights, from either format. layer.h says what they mean.
#pragma once

#include <optional>
#include <vector>

#include "models/layers/moe.h"
#include "models/model_shape.h"
#include "models/step/step.h"

namespace tessera::gemma4 {

inline constexpr Activation kGelu{Activation::Curve::kGelu};

struct AttentionWeights {
  NormWeight norm;
  const MatrixWeight* qkv = nullptr;  // No v where K=V; only q where the KV cache is shared.
  HeadWeights heads;
  const MatrixWeight* out = nullptr;
  NormWeight post_norm;
};

struct ExpertWeights {
  NormWeight router_norm;  // Its weight is s / sqrt(D).
  NormWeight norm;
  Moe moe;
  NormWeight dense_post_norm, post_norm;
};

struct FeedForwardWeights {
  NormWeight norm;
  const MatrixWeight* gate_up = nullptr;
  const MatrixWeight* down = nullptr;
  std::optional<ExpertWeights> experts;
  NormWeight post_norm;
};

// What a layer does with its per-layer embedding of the token.
struct InjectionWeights {
  Carried embeddings;
  const MatrixWeight* gate = nullptr;
  const MatrixWeight* out = nullptr;
  NormWeight post_norm;
};

struct Layer {
  AttentionWeights attention;
  FeedForwardWeights ffn;
  std::optional<InjectionWeights> injection;
  float scale = 1;
};

// Per-layer embeddings. Those of all layers lie side by side, each `hidden_size` wide.
struct LayerEmbeddings {
  int hidden_size = 0;
  const MatrixWeight* table = nullptr;
  const MatrixWeight* projection = nullptr;
  NormWeight norm;  // Its eps is D times the model's: N(y / sqrt(D)) without the division.
  Carried values;
};

struct Model {
  ModelShape shape;
  const MatrixWeight* embedding = nullptr;
  std::optional<LayerEmbeddings> layer_embeddings;
  std::vector<Layer> layers;
  WorkspaceId expert_sum;
  NormWeight output_norm;
  const MatrixWeight* output = nullptr;
  std::optional<float> logit_cap;
};

void refuse_other_activations(const Settings& settings);

// With a `target`, it reads the layers and tables of that model's assistant.
Model read_model(const Settings& settings, WeightSet& weights, const ModelShape* target = nullptr);

}  // namespace tessera::gemma4
