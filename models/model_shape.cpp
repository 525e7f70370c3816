#include "models/model_shape.h"

#include <algorithm>
#include <utility>

#include "kernels/device/device.h"

namespace tessera {

Room ModelShape::add_room(RoomSize size) {
  rooms.push_back(std::move(size));
  return {static_cast<int>(rooms.size()) - 1};
}

Room ModelShape::add_tensor_room(int cols) {
  return add_room([cols](Device&, BatchLimits most) { return sizeof(float) * most.rows * cols; });
}

Room ModelShape::add_operand_room(int cols) {
  return add_room(
      [cols](Device& device, BatchLimits most) { return device.operand_bytes(most.rows, cols); });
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

int ModelShape::window() const {
  int longest = 0;
  for (const LayerShape& layer : layers) {
    if (layer.attention) longest = std::max(longest, attention[*layer.attention].window);
  }
  return longest;
}

}  // namespace tessera
