// A model as each rank of a tensor split sees it, before any weight is loaded.
#pragma once

#include <deque>

#include "runtime/memory/footprint.h"
#include "runtime/model.h"

namespace tessera {

class ShardedModel {
 public:
  // Refuses a model that the placement's devices cannot share. `ruler` is as in Footprint.
  ShardedModel(const ModelFiles& files, const RunnerOptions& options, const Placement& placement,
               Device& ruler)
      : whole_(files, options), footprint_(whole_.shape, whole_.weights, ruler) {
    for (int rank = 0; rank < std::ssize(placement.shares); ++rank) {
      const Model& own =
          ranks_.emplace_back(files, options, read_family, Shard(rank, placement.shares));
      footprint_.ranks.emplace_back(own.shape, own.weights, ruler);
    }
  }

  const Footprint& footprint() const { return footprint_; }

 private:
  Model whole_;
  std::deque<Model> ranks_;
  Footprint footprint_;
};

}  // namespace tessera
