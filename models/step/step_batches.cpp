#include "models/step/step_batches.h"

#include <algorithm>

namespace tessera {

StepBatches::StepBatches(Device& device, const ModelShape& shape, LayerRange layers,
                         BatchLimits most, int exit_layer)
    : shape_(shape), layers_(layers) {
  for (const HeadShape heads : shape.attention) {
    all_.push_back(device.create_batch(heads, most));
    if (exit_layer + 1 < layers.end)
      needed_.push_back(device.create_batch(heads, {most.spans, most.spans, most.context}));
  }
}

TileCounts StepBatches::assign(std::span<const BatchSpan> spans, std::span<const int32_t> needed,
                               int exit_layer) {
  const auto [first, end] = layers_;
  int rows = 0;
  for (const BatchSpan& span : spans) rows += span.tokens;
  if (needed.empty()) return assign_layers(all_, spans, first, std::min(exit_layer, end));
  if (std::ssize(needed) == rows || exit_layer + 1 >= end)
    return assign_layers(all_, spans, first, end);

  keep_needed(spans, needed);
  const TileCounts before = assign_layers(all_, spans, first, exit_layer + 1);
  const TileCounts after = assign_layers(needed_, needed_spans_, exit_layer + 1, end);
  return {before.visited + after.visited, before.skipped + after.skipped};
}

void StepBatches::keep_needed(std::span<const BatchSpan> spans, std::span<const int32_t> needed) {
  needed_spans_.clear();
  int end = 0;
  for (const BatchSpan& span : spans) {
    end += span.tokens;
    if (std::ranges::binary_search(needed, end - 1))
      needed_spans_.push_back(
          {span.position + span.tokens - 1, 1, span.pages, span.window_pages, span.state});
  }
}

TileCounts StepBatches::assign_layers(const std::vector<std::unique_ptr<Batch>>& batches,
                                      std::span<const BatchSpan> spans, int attending_from,
                                      int attending_to) const {
  const auto layers = std::span(shape_.layers).first(attending_to).subspan(attending_from);
  TileCounts total;
  for (int attention = 0; attention < std::ssize(batches); ++attention) {
    const TileCounts tiles = batches[attention]->assign(spans);
    const auto users = std::ranges::count(layers, std::optional(attention), &LayerShape::attention);
    total.visited += tiles.visited * users;
    total.skipped += tiles.skipped * users;
  }
  return total;
}

}  // namespace tessera
