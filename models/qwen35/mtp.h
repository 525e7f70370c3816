// The multi-token prediction head of Qwen3.5, 3.6 and 3.8. With N for RMSNorm, at position p:
//
//   x = Weh [N(embed(token p)), N(h at p - 1)]
//   h at p = N(attention_layer(x)),  whose logits predict token p + 1
//
// Once the target has run a position, its own normed output takes the place of that h.
#pragma once

#include <memory>

#include "models/family.h"
#include "models/qwen35/weights.h"

namespace tessera::qwen35 {

// What the head borrows from the model that it drafts for.
struct MtpTarget {
  const Config& config;
  const ModelShape& shape;
  TokenTables tables;
  NormWeight output_norm;
};

// For Flash-Next's head too. A file of its own has the settings of the model that it was trained
// with.
void check_same_model(const Settings& settings, const Config& model);
TokenTables read_mtp_tables(const Reader& read, WeightSet& weights, const TokenTables& target,
                            int vocab);

// As Family::read_mtp_head().
std::unique_ptr<Family> read_mtp(const Settings& settings, WeightSet& weights,
                                 const MtpTarget& target);

}  // namespace tessera::qwen35
