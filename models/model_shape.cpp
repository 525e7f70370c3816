#include "models/model_shape.h"

#include <algorithm>
#include <utility>

#include "kernels/device/device.h"

namespace tessera {

void ModelShape::attach(const ModelShape& own_drafter) {
  drafter = &own_drafter;
  if (const auto count = static_cast<int>(drafter->role.taps.size()); count > 0)
    taps = add_carried(count * hidden_size);
}

int ModelShape::add_attention(HeadShape heads) {
  if (std::ranges::count(attention, heads) == 0) attention.push_back(heads);
  return static_cast<int>(std::ranges::find(attention, heads) - attention.begin());
}

WorkspaceId ModelShape::add_workspace(WorkspaceSize size) {
  family_buffers.push_back(std::move(size));
  return {static_cast<int>(family_buffers.size()) - 1};
}

WorkspaceId ModelShape::add_tensor_workspace(int cols) {
  return add_workspace(
      [cols](Device&, BatchLimits most) { return sizeof(float) * most.rows * cols; });
}

WorkspaceId ModelShape::add_activation_workspace(int cols) {
  return add_workspace([cols](Device& device, BatchLimits most) {
    return device.activation_bytes(most.rows, cols);
  });
}

Carried ModelShape::add_carried(int cols) {
  carried_widths.push_back(cols);
  return {static_cast<int>(carried_widths.size()) - 1};
}

int ModelShape::last_layer_with_state() const {
  int layer = layer_count() - 1;
  while (layer > 0 && !layers[layer].has_state()) --layer;
  return layer;
}

std::vector<int> ModelShape::pipeline_cuts() const {
  int last = last_layer_with_state();
  if (drafter != nullptr)
    for (const LayerShape& layer : drafter->layers)
      last = std::min(last, layer.reads_target_layer.value_or(last));
  std::vector<int> cuts;
  int earliest_read = layer_count();
  for (int cut = layer_count() - 1; cut > 0; --cut) {
    earliest_read = std::min(earliest_read, layers[cut].reads_layer.value_or(cut));
    if (earliest_read == cut && cut <= last) cuts.insert(cuts.begin(), cut);
  }
  return cuts;
}

int ModelShape::window() const {
  int longest = drafter != nullptr ? drafter->window() : 0;
  for (const LayerShape& layer : layers) {
    if (layer.attention) longest = std::max(longest, attention[*layer.attention].window);
  }
  return longest;
}

}  // namespace tessera
