// RoPE: the frequency at which each pair of a head's dimensions rotates.
#pragma once

#include <cstdint>
#include <vector>

#include "models/loading/settings.h"
#include "models/loading/weight_set.h"

namespace tessera {

struct Rope {
  std::vector<float> frequencies;  // Radians a token, for each pair.
  float gain = 1;                  // Scales the rotated q and k: YaRN's attention factor.
  int context = 0;                 // The longest sequence that they are meant for.
  RopeSections sections;
};

// Some models have different RoPE settings for their sliding-window and global layers.
enum class RopeLayers : uint8_t { kAll, kSliding, kGlobal };

// With the model's scaling applied: linear, Llama 3's, YaRN, proportional, or GGUF's table of
// divisors. The flags may replace plain, linear or YaRN scaling that all layers share.
Rope read_rope(const Settings& settings, WeightSet& weights, int head_size,
               RopeLayers layers = RopeLayers::kAll);

// Partial RoPE: only a head's first columns rotate, by default `share` of them.
Rope read_partial_rope(const Settings& settings, int head_size, double share);

// Phi's: it may be partial, and LongRoPE gives a divisor for each pair. Of its two lists this takes
// the one for long sequences, unless --rope-scaling none keeps the context to the original one.
Rope read_long_rope(const Settings& settings, WeightSet& weights, int head_size);

// Qwen's M-RoPE, for the positions of images.
RopeSections read_rope_sections(const Settings& settings, RopeSections otherwise);

// For models whose scaling the flags cannot replace.
void refuse_rope_flags(const Settings& settings);

// Peng et al., "YaRN": pairs that rotate fewer than beta_slow times in the original context are
// slowed by the whole factor, and those that rotate more than beta_fast times not at all.
struct Yarn {
  double factor = 1;
  double original_context = 1;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  // The ramp between them starts and ends at whole pairs.
};

// For families that read these settings in their own way. `size` dimensions are rotated.
std::vector<float> yarn_frequencies(int size, double base, const Yarn& yarn);

}  // namespace tessera
