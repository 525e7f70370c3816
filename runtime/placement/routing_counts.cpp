#include "runtime/placement/routing_counts.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "weights/file.h"

namespace tessera {

RoutingCounts read_routing_counts(const std::filesystem::path& path, const WeightSizes& model) {
  if (path.empty()) return {};
  const ModelFiles file(path);
  RoutingCounts all(model.layers.size());
  for (size_t layer = 0; layer < all.size(); ++layer) {
    const StoredTensor* stored =
        file.find(fmt::format("blk.{}.ffn_down_exps.weight.counts", layer));
    if (stored == nullptr) continue;
    const int experts = model.layers[layer].experts.count;
    if (stored->type != TensorType::F32 || stored->elements() != experts)
      refuse(path, "tensor {} is not {} F32 counts, one for each of the model's experts",
             quote(stored->name), experts);
    std::vector<float> counts(experts);
    std::memcpy(counts.data(), stored->data, sizeof(float) * experts);
    if (!std::ranges::all_of(counts,
                             [](float count) { return std::isfinite(count) && count >= 0; }))
      refuse(path, "tensor {} has a count that is negative or not finite", quote(stored->name));
    if (std::ranges::any_of(counts, [](float count) { return count > 0; }))
      all[layer] = std::move(counts);
  }
  file.require_unchanged();
  if (std::ranges::all_of(all, &std::vector<float>::empty))
    refuse(path, "there are no routing counts here; llama-imatrix writes them");
  return all;
}

}  // namespace tessera
