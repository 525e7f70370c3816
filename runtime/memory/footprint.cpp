#include "runtime/memory/footprint.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "kernels/offload/offload.h"
#include "models/step/workspace.h"
#include "runtime/remote_experts.h"
#include "runtime/slot_samplers.h"

namespace tessera {

size_t crossing_bytes(const ModelShape& shape, int rows) {
  return sizeof(float) * rows *
         std::reduce(shape.carried_widths.begin(), shape.carried_widths.end(),
                     shape.residual_width);
}

Footprint::Footprint(const ModelShape& model, WeightSizes sizes, WeightSizes on_gpu, Device& ruler)
    : shape(model), weights(std::move(sizes)), gpu_weights_(std::move(on_gpu)), ruler_(ruler) {}

RunnerLimits Footprint::fit(const Placement& placement, const RunnerOptions& options,
                            std::span<const size_t> free) const {
  RunnerLimits wanted = wanted_limits(shape, options, placement);
  const RunnerLimits lowered = fit_pool(wanted, shape, options, budgets(placement, wanted, free));
  wanted.slots = lowered.slots;
  wanted.step_tokens = lowered.step_tokens;
  wanted.busy_step_tokens = lowered.busy_step_tokens;
  return fit_pool(wanted, shape, options, budgets(placement, wanted, free));
}

std::vector<MemoryBudget> Footprint::budgets(const Placement& placement, const RunnerLimits& limits,
                                             std::span<const size_t> free) const {
  std::vector<MemoryBudget> all;
  for (int row = 0; row < std::ssize(placement.rows); ++row) {
    const auto& [device, layers] = placement.rows[row];
    auto own = std::ranges::find(all, device, &MemoryBudget::device);
    if (own == all.end())
      own = all.insert(own, {.device = device, .gpu = is_gpu(device), .free = free[row]});
    if (placement.splits_tensors())
      own->shards.push_back(&ranks[row].shape);
    else
      own->layers.push_back(layers);
    own->weights += weights_on(placement, row) + (row == 0 ? placement.offloaded.expert_cache : 0);
    own->working += working_on(placement, row, limits);
    own->offloads = !placement.offloaded.empty();
  }
  return all;
}

size_t Footprint::weights_on(const Placement& placement, int row) const {
  if (placement.splits_tensors()) return ranks[row].weights_on({{placement.rows[row]}}, 0);
  const WeightSizes& sizes = is_gpu(placement.rows[row].device) ? gpu_weights_ : weights;
  size_t total = row > 0 && row + 1 == placement.stages() ? sizes.tied : 0;
  for (int index = 0; index < shape.layer_count(); ++index) {
    const WeightSizes::Layer& layer = sizes.layers[index];
    const size_t remote = layer.expert_bytes * placement.remote_experts(index);
    if (placement.row_of(index) == row)
      total += layer.bytes + layer.expert_bytes * layer.experts.count - remote;
    else
      total += remote;
  }
  return total - (row == 0 ? bytes_of(placement.offloaded).vram : 0);
}

OffloadedBytes Footprint::bytes_of(const Offloaded& offloaded) const {
  OffloadedBytes bytes;
  size_t tiles = 0, largest_matrix = 0, largest_layer = 0;
  for (const int index : offloaded.matrices) {
    const WeightSizes::Movable& matrix = gpu_weights_.movable[index];
    bytes.host += matrix.offloaded_bytes;
    bytes.vram += matrix.bytes;
    if (matrix.is_embedding) continue;
    tiles = std::max(tiles, matrix.bytes);
    largest_matrix = std::max(largest_matrix, matrix.offloaded_bytes);
  }
  for (const int index : offloaded.expert_layers) {
    const WeightSizes::Layer& layer = gpu_weights_.layers[index];
    bytes.host += layer.experts.count * layer.offloaded_expert_bytes;
    bytes.experts += layer.experts.count * layer.expert_bytes;
    tiles = std::max(tiles, layer.experts.count * layer.expert_bytes);
    largest_layer = std::max(largest_layer, layer.experts.count * layer.offloaded_expert_bytes);
  }
  bytes.vram += bytes.experts;
  bytes.working = tiles + staging_bytes(largest_matrix, largest_layer);
  return bytes;
}

RankGroup::Options Footprint::collectives(const RunnerLimits& limits) const {
  const size_t logits = std::max(logit_rows(limits, true), limits.decode_rows() + 1);
  RankGroup::Options sizes{.rows = limits.step_tokens, .message = PendingTokens::bytes(limits)};
  for (const Footprint& rank : ranks) {
    sizes.cols = std::max(sizes.cols, rank.widths_.summed);
    sizes.gathered = std::max(sizes.gathered, logits * rank.widths_.gathered);
  }
  return sizes;
}

size_t Footprint::working_on(const Placement& placement, int row,
                             const RunnerLimits& limits) const {
  if (placement.splits_tensors())
    return ranks[row].working_on({{placement.rows[row]}}, 0, limits) +
           RankGroup::bytes(ruler_, static_cast<int>(ranks.size()), collectives(limits));
  const int rows = limits.step_tokens;
  const bool samples = row + 1 == placement.stages();
  const int logits = samples ? logit_rows(limits, is_gpu(placement.rows[row].device)) : 0;
  size_t total = samples ? SlotSamplers::bytes(limits) : 0;
  if (row < placement.stages())
    total += Workspace::bytes(ruler_, shape, batch_limits(limits), logits);
  if (row > 0 && row < placement.stages()) total += crossing_bytes(shape, rows);

  if (placement.splits_experts()) total += RemoteExperts::bytes(weights.largest_experts(), rows);
  if (!is_gpu(placement.rows[row].device)) return total;
  if (row == 0) total += bytes_of(placement.offloaded).working;
  return total + gpu_scratch(rows) + (row < placement.stages() ? gpu_kv_splits(limits) : 0);
}

// What a GPU's Batches take at most, on any card: each decoded row's partial results of split-KV
// attention.
size_t Footprint::gpu_kv_splits(const RunnerLimits& limits) const {
  constexpr int kMaxSplits = 144, kMaxBlocks = 384, kStateFloats = 4;
  std::vector<HeadShape> batches = shape.attention;
  if (shape.drafter != nullptr)
    std::ranges::copy_if(shape.drafter->attention, std::back_inserter(batches), [&](HeadShape own) {
      return std::ranges::count(shape.attention, own) == 0;
    });
  size_t floats = 0;
  for (const HeadShape& heads : batches) {
    const int pages = pages_for(heads.window > 0 ? heads.window + kPageTokens : limits.context);
    const size_t splits = std::min({kMaxSplits, kMaxBlocks / heads.kv_heads, pages});
    floats += splits * heads.heads * (heads.size + kStateFloats);
  }
  return sizeof(float) * floats * limits.decode_rows();
}

// What Device::reserve() takes: a GEMM's input as int8 with its scales, the MoE router's logits,
// and for each (token, expert) pair its place in the sort, its intermediate values and its result.
size_t Footprint::gpu_scratch(int rows) const {
  constexpr size_t kSortingWords = 6;
  const auto [count, top_k, hidden_size, intermediate_size] = weights.largest_experts();
  const size_t input = std::max(shape.activation_width, top_k * intermediate_size) * 5 / 4;
  const size_t pair =
      sizeof(uint16_t) * intermediate_size +
      sizeof(float) * (kSortingWords + std::max(hidden_size, 2 * intermediate_size));
  return rows * (input + sizeof(float) * count + pair * top_k);
}

}  // namespace tessera
