// BERT, RoBERTa and XLM-RoBERTa, which embed or rank.
#pragma once

#include "models/family.h"

namespace tessera {

std::unique_ptr<Family> read_bert(const Settings& settings, WeightSet& weights);

}  // namespace tessera
