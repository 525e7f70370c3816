// A step's Batches, one for each attention shape. At the early exit they drop the rows that stop.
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
  // A drafter shares its `target`'s Batch for each attention shape that they both have.
  StepBatches(Device& device, const ModelShape& shape, LayerRange layers, BatchLimits most,
              const StepBatches* target = nullptr);

  // After `exit_layer`, only the `needed` rows go on. If any layer follows it, each of them ends a
  // span, and they attend as decode. Every span names its slot. The device must be in `phase`.
  // With `only_windows`, images are bidirectional only in layers with a sliding window.
  void assign(std::span<const BatchSpan> spans, Phase phase, std::span<const int32_t> needed,
              int exit_layer, bool only_windows = false);
  void keep_needed();  // At the exit, once the device is in the decode phase.

  const Batch& of(int attention) const { return *batches_[attention]; }
  TileCounts tiles() const { return tiles_; }  // Of the step's attention, over its layers.

 private:
  std::shared_ptr<Batch> find(HeadShape heads) const;
  std::span<const BatchSpan> masked(std::span<const BatchSpan> spans, DraftMask mask);
  std::span<const BatchSpan> with_causal_images(std::span<const BatchSpan> spans);
  void assign_layers(std::span<const BatchSpan> spans, LayerRange attending);

  const ModelShape& shape_;
  LayerRange layers_;
  std::vector<std::shared_ptr<Batch>> batches_;
  std::vector<BatchSpan> needed_spans_;  // Empty unless some layer sees only those.
  std::vector<BatchSpan> masked_spans_;
  bool drafts_ = false;  // Under DrafterRole::masks.
  bool only_windows_ = false;
  int exit_layer_ = 0;
  TileCounts tiles_;
};

}  // namespace tessera
