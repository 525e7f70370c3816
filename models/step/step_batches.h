// A step's Batches: one for each attention shape, and another for the rows that pass the early
// exit.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/device/device.h"
#include "models/model_shape.h"
#include "models/placement.h"

namespace tessera {

class StepBatches {
 public:
  // After `exit_layer`, only the rows that need logits go on.
  StepBatches(Device& device, const ModelShape& shape, LayerRange layers, BatchLimits most,
              int exit_layer);

  // Returns the attention tile counts of its layers. `exit_layer` is the constructor's, or else
  // past the last layer. If any layer follows it, each of the `needed` rows ends a span.
  TileCounts assign(std::span<const BatchSpan> spans, std::span<const int32_t> needed,
                    int exit_layer);

  const Batch& of_all_rows(int attention) const { return *all_[attention]; }
  const Batch& of_needed_rows(int attention) const { return *needed_.at(attention); }

 private:
  void keep_needed(std::span<const BatchSpan> spans, std::span<const int32_t> needed);
  TileCounts assign_layers(const std::vector<std::unique_ptr<Batch>>& batches,
                           std::span<const BatchSpan> spans, int attending_from,
                           int attending_to) const;

  const ModelShape& shape_;
  LayerRange layers_;
  std::vector<std::unique_ptr<Batch>> all_, needed_;
  std::vector<BatchSpan> needed_spans_;
};

}  // namespace tessera
