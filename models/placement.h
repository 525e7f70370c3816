// Which device holds which layers, with their KV cache, which experts, and which weights stay in
// the host's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <set>
#include <string>
#include <vector>

namespace tessera {

struct LayerRange {
  int first = 0;
  int end = 0;

  int count() const { return end - first; }
  bool contains(int layer) const { return first <= layer && layer < end; }
};

// Weights that a GPU uses from the host's memory: see kernels/offload/offload.h.
struct Offloaded {
  std::set<int> expert_layers;
  std::set<int> matrices;   // Indices into WeightSizes::movable.
  size_t expert_cache = 0;  // The VRAM that is set aside for it.

  bool empty() const { return expert_layers.empty() && matrices.empty(); }
};

struct Placement {
  struct Row {
    std::string device;
    LayerRange layers;  // None, if it holds only experts.
  };

  // The pipeline's stages in order, the two devices that share the experts, or the ranks.
  std::vector<Row> rows;
  // [layer][expert]: whether it is on the second device. Empty unless the first has every layer.
  std::vector<std::vector<bool>> remote;
  Offloaded offloaded;         // Of the first row's layers.
  std::vector<double> shares;  // In a tensor split, each row's of every layer.

  bool splits_experts() const { return !remote.empty(); }
  bool splits_tensors() const { return !shares.empty(); }
  bool is_all_in_vram() const {
    return offloaded.empty() && std::ranges::count(rows, "cpu", &Row::device) == 0;
  }
  int stages() const {
    return splits_experts() || splits_tensors() ? 1 : static_cast<int>(rows.size());
  }
  int row_of(int layer) const {
    const auto holds = [layer](const Row& row) { return row.layers.contains(layer); };
    return static_cast<int>(std::ranges::find_if(rows, holds) - rows.begin());
  }
  int remote_experts(int layer) const {
    return splits_experts() ? static_cast<int>(std::ranges::count(remote[layer], true)) : 0;
  }
};

}  // namespace tessera
