// A model as its files describe it, with its drafter, before any weight is loaded.
#pragma once

#include <memory>

#include "models/family.h"
#include "runtime/load.h"

namespace tessera {

using FamilyReader = decltype(&read_family);

class Model {
 public:
  // Refuses a model that is unsupported, or a drafter that does not suit it.
  Model(const ModelFiles& files, const RunnerOptions& options, FamilyReader read = read_family,
        const Shard& shard = {});
  Model(const Model&) = delete;  // The shapes and the families point to each other.

  WeightSet weights;
  std::unique_ptr<Family> family;
  ModelShape shape;
  std::unique_ptr<Family> drafter;  // If shape.drafter is set.

  float draft_step_cost() const;  // An estimate: the drafter's time for a token, over the model's.

 private:
  void read_drafter(const ModelFiles& files, const SpeculationOptions& options);
  void read_draft_model(const Settings& settings);

  ModelShape drafter_shape_;
};

}  // namespace tessera
