#include "models/step/step_batches.h"

#include <algorithm>

namespace tessera {

StepBatches::StepBatches(Device& device, const ModelShape& shape, LayerRange layers,
                         BatchLimits most, const StepBatches* target)
    : shape_(shape), layers_(layers) {
  for (const HeadShape heads : shape.attention) {
    const std::shared_ptr<Batch> shared = target != nullptr ? target->find(heads) : nullptr;
    batches_.push_back(shared ? shared : device.create_batch(heads, most));
  }
}

std::shared_ptr<Batch> StepBatches::find(HeadShape heads) const {
  const auto found = std::ranges::find(shape_.attention, heads);
  return found == shape_.attention.end() ? nullptr : batches_[found - shape_.attention.begin()];
}

void StepBatches::assign(std::span<const BatchSpan> spans, Phase phase,
                         std::span<const int32_t> needed, int exit_layer, bool only_windows) {
  const auto [first, end] = layers_;
  exit_layer_ = exit_layer;
  only_windows_ = only_windows;
  drafts_ = !needed.empty() && !shape_.role.masks.empty();
  tiles_ = {};
  needed_spans_.clear();
  int rows = 0;
  for (const BatchSpan& span : spans) {
    rows += span.tokens;
    int rope_offset = span.rope_offset;
    for (const ImageRange& image : span.images) rope_offset += image.rope_offset();
    if (exit_layer + 1 < end && std::ranges::binary_search(needed, rows - 1))
      needed_spans_.push_back({.position = span.position + span.tokens - 1,
                               .tokens = 1,
                               .state = span.state,
                               .slot = span.slot,
                               .first_page = pages_for(span.position + span.tokens),
                               .rope_offset = rope_offset});
  }
  const bool same_plan = phase == Phase::kDecode && std::ssize(needed) == rows;
  if (same_plan) needed_spans_.clear();
  const int last = needed.empty() ? exit_layer : needed_spans_.empty() ? end : exit_layer + 1;
  assign_layers(spans, {first, std::min(last, end)});
}

void StepBatches::keep_needed() {
  if (!needed_spans_.empty()) assign_layers(needed_spans_, {exit_layer_ + 1, layers_.end});
}

// Idle spans lie at position 0, and have no earlier keys.
std::span<const BatchSpan> StepBatches::masked(std::span<const BatchSpan> spans, DraftMask mask) {
  masked_spans_.assign(spans.begin(), spans.end());
  for (BatchSpan& span : masked_spans_) {
    if (mask == DraftMask::kBidirectional) span.last_key = span.tokens - 1;
    if (mask == DraftMask::kEarlierKeys && span.position > 0) span.last_key = -1;
  }
  return masked_spans_;
}

std::span<const BatchSpan> StepBatches::with_causal_images(std::span<const BatchSpan> spans) {
  masked_spans_.assign(spans.begin(), spans.end());
  for (BatchSpan& span : masked_spans_) span.bidirectional_images = false;
  return masked_spans_;
}

void StepBatches::assign_layers(std::span<const BatchSpan> spans, LayerRange attending) {
  const auto layers = std::span(shape_.layers).first(attending.end).subspan(attending.first);
  for (int attention = 0; attention < std::ssize(batches_); ++attention) {
    std::span<const BatchSpan> own = spans;
    if (drafts_) own = masked(spans, shape_.role.masks[attention]);
    if (only_windows_ && shape_.attention[attention].window == 0) own = with_causal_images(spans);
    const TileCounts tiles = batches_[attention]->assign(own);
    const auto users = std::ranges::count(layers, std::optional(attention), &LayerShape::attention);
    tiles_.visited += tiles.visited * users;
    tiles_.skipped += tiles.skipped * users;
  }
}

}  // namespace tessera
