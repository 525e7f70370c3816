// The ops of bidirectional encoders: BERT and vision transformers.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/device/types.h"

namespace tessera {

// y = weight * (x - mean(x)) / sqrt(variance(x) + eps) + bias
struct LayerNorm {
  const float* weight = nullptr;
  const float* bias = nullptr;
  float eps = 0;
};

struct LayerNormOp {
  static constexpr const char* kName = "layer_norm";
  Tensor x;
  LayerNorm norm;
  Activations out;        // Optional.
  bool in_place = false;  // The result also replaces x, as in post-norm layers.
  // Optional, and added to x last: the bias of the GEMM that will add its result to x.
  const float* next_bias = nullptr;
};

enum class Nonlinearity : uint8_t { kNone, kGelu, kGeluTanh };

// out = nonlinearity(x w^T + bias), for x from a norm or ToActivationsOp.
struct BiasGemmOp {
  static constexpr const char* kName = "gemm, bias";
  Activations x;
  const Matrix& w;
  const float* bias = nullptr;  // Optional.
  Nonlinearity nonlinearity = Nonlinearity::kNone;
  Tensor workspace;  // Of the shape of `out`.
  Activations out;
};

// RoPE over a grid of patches. Of a head's pairs, the first half rotate by a row's first
// coordinate, and the second half by its second, each half through all the frequencies.
struct GridRope {
  const int32_t* coordinates = nullptr;  // [row, 2]. Null: no RoPE.
  const float* frequencies = nullptr;    // [head size / 4]
  // Pairs are (i, i + size / 2), or with this, (i, i + size / 4) within each half of the head.
  bool within_halves = false;
};

// The size of a head in the Batch of an EncoderAttentionOp, which pads it with zeros.
constexpr int padded_head_size(int size) { return size <= 64 ? 64 : size <= 128 ? 128 : 256; }

// softmax(scale q k^T) v. Rows of `qkv` hold the heads of q, then k, then v, as many of each. Every
// span of the batch is a whole sequence, and `bidirectional`.
struct EncoderAttentionOp {
  static constexpr const char* kName = "encoder attention";
  Activations qkv;
  Norm q_norm, k_norm, v_norm;  // Over each head, before RoPE.
  GridRope rope;
  float scale = 1;
  const Batch& batch;
  // Workspace: an F16 cache, which all layers may share, and two sets of padded heads.
  KvLayer cache;
  Activations queries, results;
  Activations out;
};

// x += positions[the row's position] + types[1 after its span's first `separator`, or else 0]
struct AddPositionsOp {
  static constexpr const char* kName = "add_positions";
  Tensor x;
  const Batch& batch;
  const float* positions = nullptr;  // [position, x.cols]
  const float* types = nullptr;      // [2, x.cols], or one row if no token is the separator.
  const Token* tokens = nullptr;
  Token separator = -1;
};

// out[s] = the mean of the rows of span s
struct MeanPoolOp {
  static constexpr const char* kName = "mean_pool";
  Tensor x;
  const Batch& batch;
  Tensor out;
};

// out[r] = or += the sum over i < terms of weights[r, i] * table[rows[r, i]]. It interpolates
// position embeddings and pools patches.
struct EmbeddingBagOp {
  static constexpr const char* kName = "embedding_bag";
  const float* table = nullptr;  // Of `out.cols` columns.
  const int32_t* rows = nullptr;
  const float* weights = nullptr;
  int terms = 1;
  Tensor out;
  Write write = Write::kStore;
};

// x = clamp(x * scale + bias, low, high). Each of the vectors is optional.
struct AffineOp {
  static constexpr const char* kName = "affine";
  Tensor x;
  const float* scale = nullptr;
  const float* bias = nullptr;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();

  constexpr float operator()(float value, int col) const {
    value = value * (scale != nullptr ? scale[col] : 1) + (bias != nullptr ? bias[col] : 0);
    return value < low ? low : value > high ? high : value;
  }
};

// out = pixels * scale + bias, with a vector for each column. `pixels` has the shape of `out`.
struct PixelsOp {
  static constexpr const char* kName = "pixels";
  const uint8_t* pixels = nullptr;
  const float* scale = nullptr;
  const float* bias = nullptr;
  Tensor out;
};

// sum += x
struct AddOp {
  static constexpr const char* kName = "add";
  Tensor sum;
  Slice x;
};

}  // namespace tessera
