// What a family declares, so that the runner can allocate its KV cache, state and workspace.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernels/device/types.h"
#include "models/drafter_role.h"
#include "models/pooler.h"

namespace tessera {

class Device;
class HostTable;

// One F16 row of `width` values, appended for each `ratio` tokens. See page_rows().
struct CompressedShape {
  int ratio = 0;
  int width = 0;
};

struct LayerShape {
  // An index into ModelShape::attention. If that has a window, only the window's keys are kept.
  std::optional<int> attention = 0;
  std::optional<int> reads_layer;         // An earlier layer, whose KV cache this one shares.
  std::optional<int> reads_target_layer;  // In a drafter: likewise, a layer of its target.
  bool values_are_keys = false;           // There is then one array, and it is always F16.
  std::vector<CompressedShape> compressed;
  size_t state_bytes = 0;  // Recurrent state for each sequence: updated in place, and checkpointed.
  size_t log_bytes = 0;    // For each draft in a span: see StateLayer::log.

  bool owns_keys() const { return attention && !reads_layer && !reads_target_layer; }
  bool has_state() const { return owns_keys() || !compressed.empty() || state_bytes > 0; }
};

// A family's own workspace buffer, which no op touches unless it is told to. What a layer leaves
// there need not reach the next one.
struct WorkspaceId {
  int index = -1;
};

// A Tensor that goes through the layers beside the residual stream, and drops the same rows at the
// early exit.
struct Carried {
  int index = -1;
};

// A workspace buffer's bytes, for the largest step.
using WorkspaceSize = std::function<size_t(Device&, BatchLimits)>;

struct ModelShape {
  std::string family;
  int vocab = 0;
  int context = 0;
  int hidden_size = 0;
  std::vector<HeadShape> attention;  // At least one. Each has a Batch.
  std::vector<LayerShape> layers;
  Pooler pooler;

  // The most columns that each kind of value in a Step has.
  int residual_width = 0;    // With hyper-connections, all streams side by side.
  int projection_width = 0;  // A GEMM's output, from a Normed or a Tensor.
  int branch_width = 0;      // A GEMM's output, from Activations.
  int activation_width = 0;

  std::vector<WorkspaceSize> family_buffers;
  std::vector<int> carried_widths;
  std::vector<const HostTable*> host_tables;

  // A model that drafts for this one. It runs beside the last layer, and its cache is in the same
  // pages and state slots.
  const ModelShape* drafter = nullptr;
  std::optional<Carried> taps;  // See DrafterRole::taps.

  // Of a drafter.
  bool reads_hidden = false;  // See Step::target_hidden().
  DrafterRole role;

  void attach(const ModelShape& own_drafter);
  int add_attention(HeadShape heads);  // Its index, whether or not it was there already.
  WorkspaceId add_workspace(WorkspaceSize size);
  WorkspaceId add_tensor_workspace(int cols);
  WorkspaceId add_activation_workspace(int cols);
  Carried add_carried(int cols);

  int layer_count() const { return static_cast<int>(layers.size()); }
  // Past this layer, a row matters only if it needs logits.
  int last_layer_with_state() const;
  // The layers at which a later pipeline stage may begin: no layer reads a KV cache on another
  // device, and the early exit is in the last stage.
  std::vector<int> pipeline_cuts() const;
  int window() const;  // The longest of any layer, the drafter's too; 0 if none has one.
};

}  // namespace tessera
