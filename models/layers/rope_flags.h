// What the command line puts in place of a model's own RoPE scaling.
#pragma once

#include <string>

namespace tessera {

// Empty, or zero, leaves the model's value.
struct RopeFlags {
  std::string type;          // --rope-scaling: none, linear or yarn
  double factor = 0;         // --rope-scale
  int original_context = 0;  // --yarn-orig-ctx

  bool any() const { return !type.empty() || factor > 0 || original_context > 0; }
};

}  // namespace tessera
