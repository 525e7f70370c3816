// What DeepSeek-V4 does between its projections and AttentionOp. A layer runs:
//
//   GemmOp            h -> latent, row, the compressors' values and gates, the indexer's weights
//   CacheKeysOp       the latent's norm, the window's row and the compressed rows
//   GemmOp            normed latent -> queries, the indexer's queries
//   RopeQueriesOp
//   SelectRowsOp      only with an indexer
//
// Below, rope() rotates the adjacent pairs in a head's last kRopeColumns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/device/types.h"

namespace tessera {

inline constexpr int kLatentHeadSize = 512;  // Of queries, and of the rows that they attend to.
inline constexpr int kIndexHeadSize = 128;
inline constexpr int kMaxIndexHeads = 64;
inline constexpr int kMaxCompressions = 2;

// Pools each block of `ratio` tokens into a row, with a softmax over tokens for each column:
//   row b = rope(rms_norm(sum of softmax(gate + bias) * value), at position b * ratio)
// With overlap, inputs are twice as wide as a row, and row b pools the first halves of block b - 1,
// if there is one, with the second halves of block b.
struct Compressor {
  int ratio = 0;  // A power of two, up to kCheckpointTokens.
  int width = 0;  // Of a row: kLatentHeadSize or kIndexHeadSize.
  bool overlap = false;
  const float* bias = nullptr;  // [position % ratio, input_width()]
  Norm norm;
  const float* frequencies = nullptr;  // [kRopeColumns / 2]

  constexpr int open_rows() const { return overlap ? 2 : 1; }  // Rows that a token adds to.
  constexpr int input_width() const { return open_rows() * width; }
  constexpr size_t page_bytes() const { return sizeof(uint16_t) * page_rows(ratio) * width; }
  // An unfinished row is a running softmax: three floats for each column. A draft takes as much of
  // the log.
  constexpr size_t state_bytes() const { return 3 * sizeof(float) * open_rows() * width; }
};

// A compressor's work in one step. Its bits do not depend on how a sequence is cut into spans.
struct Compression {
  Compressor compressor;
  Slice values, gates;
  StateLayer state;
  KvLayer cache;  // Finished rows go to its keys, through BatchSpan::pages.
};

struct KeyInputs {
  Slice latent;
  Norm latent_norm;
  Activations normed_latent;  // Receives rms_norm(latent).

  Slice row;  // kLatentHeadSize wide.
  Norm row_norm;
  const float* cos_sin = nullptr;
  KvLayer window;  // F16. Its keys receive rope(rms_norm(row)), through BatchSpan::window_pages.

  std::span<const Compression> compressions;  // Host memory; up to kMaxCompressions.
};

// Both slices start on a multiple of four columns, in rows of such a length.
struct QueryInputs {
  const float* cos_sin = nullptr;
  Slice heads;  // Of kLatentHeadSize each.
  float eps = 0;
  Activations queries;  // Receives rope(head / sqrt(mean(head^2) + eps)), for AttentionOp.

  Slice index_heads;          // Of kIndexHeadSize each. Without an indexer it has no columns.
  Activations index_queries;  // Receives rope(head), for SelectRowsOp.
};

// score[b] = sum over heads of weight * relu(query . key[b]), for the rows b that a token sees:
// the first (position + 1) / ratio. A positive factor would change no choice, so there is none.
struct Indexer {
  Activations queries;
  Slice weights;  // A column for each head, up to kMaxIndexHeads.
  KvLayer cache;  // From a Compression of kIndexHeadSize.
  int ratio = 0;
  int top = 0;
};

// The batches of these ops have one KV head of kLatentHeadSize, and a window.

// Fills `cos_sin`, kRopeColumns wide, as AttentionOptions::cos_sin: pair i of a token is rotated by
// f32(position * frequencies[i]).
struct RopeTableOp {
  static constexpr const char* kName = "rope table";
  const float* frequencies = nullptr;
  const Batch& batch;
  Tensor cos_sin;
};

struct CacheKeysOp {
  static constexpr const char* kName = "cache_keys";
  KeyInputs inputs;
  const Batch& batch;
};

struct RopeQueriesOp {
  static constexpr const char* kName = "rope queries";
  QueryInputs inputs;
};

// Writes SelectedKeys' `rows` and `counts`, with a capacity of indexer.top: each token's rows of
// the highest scores, rising. Of rows that tie, the lowest win.
struct SelectRowsOp {
  static constexpr const char* kName = "indexer";
  Indexer indexer;
  const Batch& batch;
  int32_t* rows = nullptr;
  int32_t* counts = nullptr;
};

}  // namespace tessera
