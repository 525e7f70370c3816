// Rotary position embedding: how fast each pair of a head's dimensions turns.
#pragma once

#include <vector>

#include "models/settings.h"
#include "models/weight_set.h"

namespace tessera {

struct Rope {
  std::vector<float> frequencies;  // Radians a token, for each pair.
  float gain = 1;                  // On the rotated q and k.
  int context = 0;                 // The longest sequence that they are meant for.
};

// With the model's scaling applied: linear, Llama 3's, YaRN, or GGUF's table of divisors.
Rope read_rope(const Settings& settings, WeightSet& weights, int head_size);

}  // namespace tessera
