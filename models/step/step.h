// What a family's layers are written in: the device's ops, over a workspace that is allocated once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "kernels/device/device.h"
#include "models/loading/weight_set.h"
#include "models/model_shape.h"

namespace tessera {

class CacheMemory;
class Rank;
class SplitMoe;
class StepBatches;
struct Workspace;

// A step's inputs, in device memory.
struct StepInputs {
  int rows = 0;
  const Token* tokens = nullptr;  // As EmbedOp takes them, with `chosen`.
  const Token* chosen = nullptr;
  int needed = 0;                        // How many rows need logits.
  const int32_t* needed_rows = nullptr;  // Which, in rising order unless `block` is set.
  const Token* needed_tokens = nullptr;
  int exit_layer = 0;  // The early exit: other rows stop in this layer, unless it is past the last.
  Phase phase = Phase::kPrefill;
  Phase exit_phase = Phase::kDecode;         // Of the needed rows, from the exit to their logits.
  SplitMoe* remote_experts = nullptr;        // If a second device holds some.
  Rank* rank = nullptr;                      // Under tensor parallelism.
  int vocab = 0;                             // Logits are computed for so many first tokens.
  bool keeps_hidden = false;                 // A drafter reads every row after the last layer.
  bool block = false;                        // The rows are a drafter's blocks.
  std::function<void(Tensor)> place_images;  // Optional: overwrites their rows of the embedding.
  // For a drafter.
  Tensor target_hidden;
  const CacheMemory* target_cache = nullptr;
};

// HeadTransform, in terms of weights that need not be loaded yet.
struct HeadWeights {
  const VectorWeight* bias = nullptr;
  NormWeight q_norm, k_norm, v_norm;
  const VectorWeight* frequencies = nullptr;
  RopePairs pairs = RopePairs::kSplit;
  float rope_gain = 1;
  int unrotated = 0;
  RopeSections sections;
};

inline Tensor some_rows(Tensor x, int first, int count) {
  return {x.data + ptrdiff_t{first} * x.cols, count, x.cols};
}

// A Tensor from a method lasts until the next of its kind is made: a projection, a branch or
// logits. Activations, and residual streams, last until two more have been made. A value that must
// last longer is given a workspace buffer, through the overloads that take `out`.
class Step {
 public:
  Step(Device& device, const ModelShape& shape, const Workspace& workspace, StepBatches& batches,
       const CacheMemory& cache, const StepInputs& inputs);

  Tensor embed(const MatrixWeight& table,
               float scale = 1);  // Gives a residual stream, with any images.
  Tensor embed(const MatrixWeight& table, float scale, Tensor out);
  // Each token's rows of the table, side by side. Only its layer may ask, before needed_rows().
  Tensor host_rows(const HostTable& table) const;
  Normed rms_norm(Tensor x, const NormWeight& norm);  // Deferred to the GEMM that consumes it.

  // x w^T. If ranks share `w`, each of them gets the whole result.
  Tensor project(const Normed& x, const MatrixWeight& w);
  Tensor project(Tensor x, const MatrixWeight& w);
  Tensor project(Activations x, const MatrixWeight& w);  // Gives a branch.
  Tensor project(const Normed& x, const MatrixWeight& w, Tensor out);
  Tensor project(Tensor x, const MatrixWeight& w, Tensor out);
  Tensor project(Activations x, const MatrixWeight& w, Tensor out);
  void add_projection(Tensor sum, Activations x, const MatrixWeight& w);  // sum += x w^T

  // scale * (x + rms_norm(branch)), as a new residual stream. The sum is deferred: if the next op
  // is a GEMM that reads it, it is fused into that GEMM.
  Tensor add_normed(Tensor x, Tensor branch, const NormWeight& norm, float scale = 1);
  Tensor add_normed(Tensor x, Tensor branch, const NormWeight& norm, float scale, Tensor out);

  Activations gated_linear(const Normed& x, const MatrixWeight& w);
  Activations activate(Tensor gate, Slice up, Activation activation);
  Activations rotate_and_cache(Slice qkv, const HeadWeights& heads);  // RoPE. Returns the queries.
  Activations attention(Activations queries, const AttentionOptions& options);
  // rotate_and_cache(), then attention(). It returns nothing unless output_is_needed().
  Activations rotate_and_attend(Slice qkv, const HeadWeights& heads,
                                const AttentionOptions& options);
  Tensor logits(const Normed& x, const MatrixWeight& w);
  Tensor soft_cap(Tensor x, float cap);  // In place.

  // The early exit. Once the last layer with a KV cache or state has written it, a row matters only
  // if it needs logits. So a layer may return there if no output is needed, and may pass the
  // residual stream through needed_rows() once its rows no longer interact. Otherwise that happens
  // after the layer. The phase changes there, even if every row is needed.
  bool output_is_needed() const { return layer_ < inputs_.exit_layer || inputs_.needed > 0; }
  Tensor needed_rows(Tensor x);
  // The same, in a family whose drafter reads hidden states. For its sake, finish(x) may also be
  // called: it runs the rest of the last layer on all rows, in place.
  Tensor needed_rows(Tensor x, const std::function<void(Tensor)>& finish);
  // What that drafter reads, if the last layer returns something else.
  void leave_for_drafter(Tensor x) { finished_ = finished_.data != nullptr ? finished_ : x; }

  // Workspace memory, with a row for each of rows().

  Tensor tensor(WorkspaceId id, int cols) const;
  Activations activations(WorkspaceId id, int cols) const;
  void* memory(WorkspaceId id) const;
  Tensor carried(Carried value) const;
  Tensor new_residual(int cols);
  Tensor new_projection(int cols) const;
  Tensor new_branch(int cols) const;
  Tensor new_logits(int rows) const;
  Activations new_activations(int cols) { return new_activations(rows(), cols); }
  Activations new_activations(int rows, int cols);

  // For layers that run ops themselves.

  Device& device();  // Every value made so far is then complete, or enqueued.
  // `x` for an op that takes a Normed, with add_normed()'s deferred sum fused in if x is that sum.
  // The op must follow at once, and not write to a branch.
  Normed fused(Normed x);
  int rows() const { return narrowed_ ? inputs_.needed : inputs_.rows; }
  Phase phase() const { return exited_ ? inputs_.exit_phase : inputs_.phase; }
  BatchLimits limits() const;  // Those that the workspace was sized for.
  const Token* tokens() const { return narrowed_ ? inputs_.needed_tokens : inputs_.tokens; }
  const Token* chosen() const { return inputs_.chosen; }
  // For a drafter that follows its target's pass: the target's taps, which last until it writes to
  // a buffer of its family's, or else the target's last residual stream, which lasts until the
  // second that this step makes. Empty while it drafts.
  Tensor target_hidden() const { return inputs_.target_hidden; }
  const int32_t* target_rows() const;  // Which rows those are; null if they are all.
  SplitMoe* remote_experts() const { return inputs_.remote_experts; }
  Rank* rank() const { return inputs_.rank; }
  // The current layer's.
  const Batch& batch() const;
  KvLayer cache() const;
  KvLayer compressed(int index) const;  // In the order of LayerShape::compressed.
  StateLayer state() const { return state(layer_); }
  StateLayer state(int layer) const;

  // For the runner.

  void enter_layer(int index, Tensor x);
  Tensor leave_layers(Tensor x);  // Gives the rows that need logits.
  Tensor mean_rows(Tensor x);     // In its place: the mean of each span, which has one needed row.
  // The drafter's target_hidden(), once the last layer to run has returned `x`.
  Tensor hidden(Tensor x) const;
  bool normalise_after_projection(const Normed& x);  // Whether x.workspace is now filled.
  void flush();  // Enqueues what add_normed() and add_projection() deferred.

 private:
  // A residual stream that nothing has computed yet.
  struct Pending {
    Residual sum;
    Tensor out;
  };

  int attention_index() const { return shape_.layers[layer_].attention.value_or(0); }
  void multiply(const Normed& x, const MatrixWeight& w, Tensor out);  // This rank's own result.
  void gather_logits(const Normed& x, const MatrixWeight& w, Tensor out);
  void take_exit();
  void gather_carried();

  Device& device_;
  const ModelShape& shape_;
  const Workspace& workspace_;
  StepBatches& batches_;
  const CacheMemory& cache_;
  StepInputs inputs_;
  int layer_ = 0;
  bool exited_ = false;
  bool narrowed_ = false;  // Some rows stopped at the exit.
  Tensor finished_;        // All rows, if they were finished for a drafter.
  Pending pending_;
  std::optional<GemmOp> projection_;  // Deferred, so that it can take the norm that follows.
  size_t residuals_made_;
  size_t activations_made_ = 0;
};

}  // namespace tessera
