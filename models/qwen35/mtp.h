// The multi-token prediction head of Qwen3.5, 3.6 and 3.8. With N for RMSNorm, at position p:
//
//   x = Weh [N(embed(token p)), N(h at p - 1)]
//   h at p = N(attention_layer(x)),  whose logits predict token p + 1
//
// Once the target has run a position, its own normed output takes the place of that h.
#pragma once

#include <memory>

#include "models/family.h"
#include "models/qwen35/config.h"

namespace tessera::qwen35 {

// What the head borrows from the model that it drafts for.
struct MtpTarget {
  const Config& config;
  const ModelShape& shape;
  const MatrixWeight& embedding;
  NormWeight output_norm;
  const MatrixWeight& output;
};

// As Family::read_mtp_head().
std::unique_ptr<Family> read_mtp(const Settings& settings, WeightSet& weights,
                                 const MtpTarget& target);

}  // namespace tessera::qwen35
