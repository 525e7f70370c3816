// What a drafter takes from the model that it drafts for, its target.
#pragma once

#include <vector>

#include "models/family.h"

namespace tessera {

// Refuses a drafter whose setting, if it has it, is not the target's.
void require_same(const Settings& settings, const Name& key, int targets);

// The drafter's own embedding and LM head where its files have them, or else the target's.
TokenTables read_token_tables(WeightSet& weights, const TokenTables& target, int vocab,
                              const Name& embedding, const Name& output = {});

// DrafterRole::taps, from the list in `key` plus `offset`, or else from `otherwise`.
std::vector<int> read_taps(const Settings& settings, const Family& target, const Name& key,
                           int offset, std::vector<int> otherwise = {});

}  // namespace tessera
