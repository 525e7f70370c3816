// Which device holds which layers, with their weights and their cache.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "kernels/device.h"

namespace tessera {

struct Placement {
  struct Row {
    int end_layer = 0;  // Its layers start where the row before it ends.
    std::unique_ptr<Device> device;
  };

  std::vector<Row> rows;

  Device& device_of(int layer) const {
    return *std::ranges::upper_bound(rows, layer, {}, &Row::end_layer)->device;
  }
};

}  // namespace tessera
