// The argument types that ops share. Pointers in these and in the ops are device memory unless they
// say otherwise.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "kernels/quant/tensor_type.h"

namespace tessera {

using Token = int32_t;

// Prompt tokens are prefilled; generated and draft tokens are decoded. The phase selects an op's
// arithmetic. Within a phase, a row's bits depend on nothing but its own sequence.
enum class Phase : uint8_t { kPrefill, kDecode };

// Some consecutive columns of a Tensor.
struct Slice {
  const float* data = nullptr;
  int rows = 0;
  int cols = 0;
  int stride = 0;

  constexpr const float* row(int index) const { return data + static_cast<size_t>(index) * stride; }
};

// Dense row-major f32, one row for each token.
struct Tensor {
  float* data = nullptr;
  int rows = 0;
  int cols = 0;

  constexpr operator Slice() const { return {data, rows, cols, cols}; }
};

constexpr Slice columns(Tensor x, int first, int count) {
  return {x.data + first, x.rows, count, x.cols};
}

// The input of a GEMM, in a layout that only its device knows. Its storage takes
// Device::activation_bytes(rows, cols) bytes.
struct Activations {
  void* data = nullptr;
  int rows = 0;
  int cols = 0;
};

// Weights in a device's own layout.
class Matrix {
 public:
  Matrix(int rows, int cols) : rows_(rows), cols_(cols) {}
  virtual ~Matrix() = default;

  int rows() const { return rows_; }  // The width of the result.
  int cols() const { return cols_; }
  virtual size_t bytes() const = 0;

 private:
  int rows_, cols_;
};

// RMSNorm: y = weight * x / sqrt(mean(x^2) + eps). Without a weight there is no norm: y = x.
struct Norm {
  const float* weight = nullptr;
  float eps = 0;
};

// A residual add with a post-norm: scale * (stream + rms_norm(branch)), as in layers that also norm
// what they add.
struct Residual {
  Tensor stream;
  Tensor branch;
  Norm norm;
  float scale = 1;
};

// A deferred RMSNorm of x. The GEMM that consumes it either fuses the norm or first writes the
// normalised rows to `workspace`. If `from` has a branch, x is not computed yet: the GEMM also
// writes it, as AddNormedOp would.
struct Normed {
  Tensor x;
  Norm norm;
  Activations workspace;
  Residual from;
};

// A gated activation: f(min(gate, limit)) * clamp(up, -limit, limit)
struct Activation {
  enum class Curve : uint8_t { kSilu, kGelu };  // GELU in its tanh form.

  Curve curve = Curve::kSilu;
  float limit = std::numeric_limits<float>::infinity();
};

constexpr float squared_relu(float x) { return x < 0 ? 0 : x * x; }  // It lets NaN through.

enum class Write : uint8_t { kStore, kAdd };

// Tokens in one page of the KV cache. A page is also attention's tile of keys.
inline constexpr int kPageTokens = 64;

constexpr int pages_for(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

// Multi-head latent attention (MLA) caches a latent vector and a RoPE key as one row, for all
// heads.
inline constexpr int kLatentSize = 512;
inline constexpr int kLatentKeySize = 576;

// The columns of a head's result. With latent keys, the values are the latent vectors alone.
constexpr int value_size(int head_size) {
  return head_size == kLatentKeySize ? kLatentSize : head_size;
}

struct HeadShape {
  int heads = 0;
  int kv_heads = 0;
  int size = 0;
  int window = 0;  // Sliding window: the keys that a query sees, its own included; 0: all.

  bool operator==(const HeadShape&) const = default;
};

// The first key that a token sees.
constexpr int first_key(int position, int window) {
  return window > 0 && position >= window ? position + 1 - window : 0;
}

// One layer's KV cache. Each array is [page, kv_head] blocks. A block is kPageTokens rows of a
// head: as F16 or BF16, or as Q8_0 or Q4_0, with all of its codes first and then an f16 scale for
// each 32 of them. See attention/cache_format.h. Whatever lies past a sequence's length may hold
// anything, NaN included. `values` may equal `keys`.
struct KvLayer {
  void* keys = nullptr;
  void* values = nullptr;
  int pages = 0;
  TensorType key_type = TensorType::F16;
  TensorType value_type = TensorType::F16;
};

constexpr int cache_block_bytes(TensorType type, int head_size) {
  const int scales = head_size / 16;
  return kPageTokens * (type == TensorType::Q8_0   ? head_size + scales
                        : type == TensorType::Q4_0 ? head_size / 2 + scales
                                                   : 2 * head_size);
}

// Compressed keys have one F16 row for each `ratio` tokens, a power of two. A row lies in the page
// of its last token, and a block has page_rows(ratio) of them.
constexpr int page_rows(int ratio) { return ratio < kPageTokens ? kPageTokens / ratio : 1; }
constexpr int page_of_row(int row, int ratio) { return ((row + 1) * ratio - 1) / kPageTokens; }
constexpr int slot_of_row(int row, int ratio) { return row % page_rows(ratio); }

// Sparse attention: the keys that each token selects by index, found through BatchSpan::pages.
struct SelectedKeys {
  KvLayer cache;  // F16, unless `ratio` is 1. Without keys, there is no selection.
  int ratio = 1;
  // [token, capacity], of which the first counts[token] are distinct rows that the token can see.
  // If null, it selects all that it can see: the first (position + 1) / ratio.
  const int32_t* rows = nullptr;
  const int32_t* counts = nullptr;
  int capacity = 0;
  // In prefill, a token before this position selects every key that it sees in the layer's own
  // cache, whose values are not its keys. It gets the bits of attention without a selection.
  int dense_length = 0;
};

inline constexpr int kRopeColumns = 64;

struct AttentionOptions {
  float scale = 1;
  const float* sinks = nullptr;  // [heads]: attention sinks, unscaled scores with no value.
  // With a selection, a token sees these keys and its window, in one softmax. Without a window it
  // sees only these; if there are none, its result is zero.
  SelectedKeys selected;
  // [token, kRopeColumns / 2, (cos, sin)]: the adjacent pairs in the last kRopeColumns of each head
  // of the result are rotated back by these angles (inverse RoPE).
  const float* cos_sin = nullptr;
};

inline constexpr int kMaxDrafts = 15;  // In one span.

// One layer's share of the state slots that hold sequences' recurrent state.
struct StateLayer {
  void* data = nullptr;  // In slot 0.
  size_t stride = 0;     // Bytes from one slot to the next.
  // Where an op logs what it needs of a span's drafts, by BatchSpan::slot. See BatchSpan::drafts.
  void* log = nullptr;
  size_t log_stride = 0;
};

// For its bits to be those of any other chunking, a prefill chunk must start at a multiple of this.
inline constexpr int kChunkAlignment = 32;

// Recurrent state is checkpointed only at multiples of this.
inline constexpr int kCheckpointTokens = 128;

// Asks that the state after `position` tokens also be written to `state_slot`.
struct StateCheckpoint {
  int32_t position = 0;
  int32_t state_slot = 0;
};

enum class RopePairs : uint8_t { kAdjacent, kSplit };  // (2i, 2i + 1) or (i, i + size / 2)

// Interleaved M-RoPE. Pair i rotates by a token's row in its image if i % 3 is 1 and i < 3 * rows,
// by its column if i % 3 is 2 and i < 3 * columns, and otherwise by its position in time.
struct RopeSections {
  int rows = 0;
  int columns = 0;
};

// What happens to q, k and v between their projection and attention, in this order.
struct HeadTransform {
  const float* bias = nullptr;         // Optional: one value for each column of q, k and v.
  Norm q_norm, k_norm, v_norm;         // Over each head.
  const float* frequencies = nullptr;  // RoPE rotates pair i by f32(position * frequencies[i]).
  RopePairs pairs = RopePairs::kSplit;
  float rope_gain = 1;  // Multiplies the rotated q and k, as YaRN asks.
  int unrotated = 0;    // Columns at the end of a head that RoPE leaves alone.
  RopeSections sections;
};

// An image's tokens in a sequence, or those of one of its tiles.
struct ImageRange {
  int32_t position = 0;
  int32_t tokens = 0;
  // With M-RoPE, the tokens in a row of its grid; otherwise 0. They share one position in time, and
  // the text after them goes on as if they were as many as the grid's longer side.
  int32_t columns = 0;

  constexpr int end() const { return position + tokens; }
  // What it adds to the RoPE positions of later tokens.
  constexpr int rope_offset() const {
    return columns == 0 ? 0 : (columns > tokens / columns ? columns : tokens / columns) - tokens;
  }
};

// Consecutive tokens of one sequence. A step's rows are its spans' tokens, in order.
struct BatchSpan {
  int position = 0;  // Of the first token.
  int tokens = 0;
  // Host memory: the block table from `first_page` on, through the span's last token.
  std::span<const int32_t> pages;
  // The same for sliding-window layers. Entries that lie wholly before the first token's window may
  // be anything.
  std::span<const int32_t> window_pages;
  // The state slot that ops update in place. At position 0 it may hold anything.
  int state = 0;
  // Ascending, after `position` and before the span's end.
  std::span<const StateCheckpoint> checkpoints;
  // A Batch keeps each slot's block tables, so the entries before `first_page` are those that the
  // slot's earlier spans gave. By default, the slot is the span's index.
  std::optional<int> slot;
  int first_page = 0;
  // Optional, in decode: the true position is *device_position + device_offset, which is up to
  // `unverified` past `position`. The block tables must then reach as much further.
  const int32_t* device_position = nullptr;
  int unverified = 0;
  int device_offset = 0;
  // In decode: all tokens but the first may be drafts. Recurrent state cannot be rewound, so ops
  // leave it as it stands before the drafts, and log them. Such a span has no checkpoints.
  int drafts = 0;
  // If the slot's last span had drafts: how many were accepted. Ops apply those to the state first.
  const int32_t* accepted = nullptr;
  // Optional, in decode, for an AttentionOp without a selection: all its tokens attend as one would
  // that lay so many positions after the first, or before it. RoPE still uses their own positions.
  std::optional<int> last_key;
  // In prefill: the images that the span overlaps, ascending.
  std::span<const ImageRange> images;
  // The sum of rope_offset() over the sequence's images before those.
  int rope_offset = 0;
  // In prefill: the tokens of each image, which must end within the span, also see the rest of it.
  // A sliding window still hides what is too far behind.
  bool bidirectional_images = false;
  bool bidirectional = false;  // In prefill: all of its tokens see each other.

  constexpr int max_length() const { return position + unverified + tokens; }
};

struct BatchLimits {
  int rows = 0;
  int spans = 0;
  int context = 0;      // Most tokens in one sequence.
  int decode_rows = 0;  // Most rows in the decode phase, if that is more than `spans`.
};

// Pairs of a query tile and a key tile in one layer, for one KV head. Skipped tiles are all others
// that the step's sequences hold: what a kernel with a mask over a shared cache would walk.
struct TileCounts {
  int64_t visited = 0;
  int64_t skipped = 0;
};

// A step's positions, its sequences' block tables, and the key tiles that each tile of queries can
// see. It is assigned once a step and read by every layer.
class Batch {
 public:
  virtual ~Batch() = default;

  // Plans for the device's phase. Ordered with its ops, so earlier steps may still be running.
  virtual TileCounts assign(std::span<const BatchSpan> spans) = 0;
};

}  // namespace tessera
