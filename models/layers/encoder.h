// The layer of BERT and of vision transformers: LayerNorm, biases and bidirectional attention.
#pragma once

#include "kernels/encoder/ops.h"
#include "models/loading/weight_set.h"
#include "models/model_shape.h"

namespace tessera {

class Step;

struct LayerNormWeight {
  const VectorWeight* weight = nullptr;
  const VectorWeight* bias = nullptr;
  float eps = 0;

  LayerNorm on_device() const { return {address_of(weight), address_of(bias), eps}; }
};

struct Linear {
  const MatrixWeight* weight = nullptr;
  const VectorWeight* bias = nullptr;  // Optional.
};

struct EncoderLayer {
  // Each comes before its sublayer. So in a post-norm model, the first is the last norm of the
  // layer before, or that of the embedding.
  LayerNormWeight attention_norm, ffn_norm;
  Linear qkv, out, up, down;
};

// What all the layers of an encoder share.
struct Encoder {
  int heads = 0;
  int head_size = 0;
  Nonlinearity nonlinearity = Nonlinearity::kGelu;
  bool post_norm = false;
  WorkspaceId queries, results;

  // Gives `shape`, which has its hidden size, these layers with their workspace. They keep nothing
  // between steps, so they share one layer's KV cache.
  void declare(ModelShape& shape, int layers, int intermediate_size);
};

// nonlinearity(x w^T + bias). It overwrites the step's projection.
Activations linear(Step& s, Activations x, const Linear& w,
                   Nonlinearity nonlinearity = Nonlinearity::kNone);

struct EncoderHeads {
  NormWeight q_norm, k_norm, v_norm;
  GridRope rope;
  float scale = 0;  // 0: one over the root of the head size.
};

Activations encoder_attention(Step& s, const Encoder& encoder, Activations qkv,
                              const EncoderHeads& heads = {});

// In place.
void encoder_layer(Step& s, const Encoder& encoder, const EncoderLayer& w, Tensor x,
                   const GridRope& rope = {});

}  // namespace tessera
