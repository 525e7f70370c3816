// Gemma 4's assistant, its MTP head. With N for RMSNorm, for the last token and then each draft:
//
//   x = Wpre [the target's embedding of the token, h]
//   y = N(layers(x)),  whose logits predict the next token;  h = Wpost y
//
// At first h is the target's normed output before the last token. The layers have no keys or
// values. They attend, always from that token's position, to those of the target's last layer of
// their kind.
#pragma once

#include <memory>

#include "models/family.h"
#include "models/gemma4/weights.h"

namespace tessera::gemma4 {

// As Family::read_mtp_head().
std::unique_ptr<Family> read_assistant(const Settings& settings, WeightSet& weights,
                                       const Model& target, const TokenTables& tables);

}  // namespace tessera::gemma4
