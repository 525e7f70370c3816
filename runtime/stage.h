// A pipeline stage: a range of layers on one device, with their KV cache, state and workspace.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "kernels/device/link.h"
#include "models/family.h"
#include "models/step/cache_memory.h"
#include "models/step/step.h"
#include "models/step/step_batches.h"
#include "models/step/workspace.h"
#include "runtime/host_rows.h"
#include "runtime/step_rows.h"

namespace tessera {

// Only its device's thread uses a stage. A forward pass is begin(), then run().
class Stage {
 public:
  struct Setup {
    LayerRange layers;
    BatchLimits most;
    int logit_rows = 0;  // Rows of logits held at once, by the last stage.
    int exit_layer = 0;  // See StepInputs. It must not lie before the last stage.
    PendingTokens pending;
    SplitMoe* remote_experts = nullptr;
    int guessed_tokens = 0;  // Most in one pass.
  };

  // Takes the logits, or the pooled results, of the needed rows from `first` on.
  using LogitsSink = std::function<void(Tensor logits, int first)>;

  // A drafter's stage shares working memory with its `target`, the model's last stage.
  Stage(Device& device, const Family& family, const ModelShape& shape, const Setup& setup,
        const Stage* target = nullptr);
  void allocate_cache(CacheTypes types, PoolSizes sizes, int threads);

  void join(Rank& rank) { rank_ = &rank; }  // Its family is then a shard.

  Device& device() const { return device_; }
  const CacheMemory& cache() const { return *cache_; }
  float* logits() const { return static_cast<float*>(workspace_.logits.get()); }

  void start(int slot, std::span<const Token> known);
  // Setup::pending must hold what the step reads.
  void begin(const StepRows& rows, std::span<const SampleRow> sampling);
  void upload(std::span<const SampleRow> sampling);  // For a step that only samples.
  const SampleRow* sampling() const { return sampling_; }
  TileCounts run(const StepRows& rows, const LogitsSink& sink);
  // What the shape's drafter reads of the last pass: see Step::target_hidden().
  Tensor hidden() const { return outputs_.hidden; }
  // A drafter's whole pass over its target's rows, which only fills its cache. `pending` is as it
  // stood before them.
  void follow(const StepRows& rows, const PendingTokens& pending, Tensor hidden);

  // The residual stream and the carried tensors: where run() reads them, and where it leaves them.
  std::vector<Piece> arriving() const { return crossing(workspace_.residuals.front().get()); }
  std::vector<Piece> leaving() const { return crossing(outputs_.residual.data); }

 private:
  struct Outputs {
    Tensor residual;  // In the last stage, the rows that need logits, if any. Otherwise all rows.
    Tensor hidden;
  };

  bool is_last() const { return setup_.layers.end == shape_.layer_count(); }
  std::vector<Piece> crossing(void* residual) const;
  void upload_inputs(const StepRows& rows, std::span<const int32_t> needed,
                     std::span<const SampleRow> sampling, const PendingTokens& pending);
  void assign_batches(const StepRows& rows, std::span<const int32_t> needed,
                      const PendingTokens& pending);
  Outputs run_layers(Step& step);
  void run_logits(Step& step, const StepRows& rows, const LogitsSink& sink);
  void run_decode_graph(Step& step, bool has_drafts);

  Device& device_;
  const Family& family_;
  const ModelShape& shape_;
  Setup setup_;
  const Stage* target_;  // Null unless this is a drafter's.
  Rank* rank_ = nullptr;
  StepBatches batches_;
  Workspace workspace_;
  Buffer input_memory_;  // One buffer serves all steps, since the device runs them in order.
  ImageWriter image_writer_;
  std::unique_ptr<CacheMemory> cache_;
  std::unique_ptr<HostRows> host_rows_;  // Null unless one of the layers has a host table.

  std::vector<std::byte> packed_;
  std::vector<BatchSpan> spans_;
  std::span<const ImageRows> images_;  // A drafter has none: it reads their tokens.
  StepInputs inputs_;
  const SampleRow* sampling_ = nullptr;
  Outputs outputs_;
  std::map<uint64_t, Outputs> graph_outputs_;  // Where each captured graph leaves them.
};

}  // namespace tessera
