// What a model's files and the user's flags say that it does.
#pragma once

#include <optional>
#include <string_view>

#include "models/loading/weight_set.h"

namespace tessera {

// The task and the pooling; the family adds the rest. An encoder never generates.
Pooler read_pooler(const Settings& settings, const WeightSet& weights, bool bidirectional);

// `context`, or the lower limit that sentence-transformers gives the model.
int pooled_context(const Settings& settings, int context);

// A token by its spelling in the model's tokenizer.
std::optional<Token> find_token(const Settings& settings, std::string_view spelling);

// A classifier's rows in the order of Pooler::size: its one label, or "yes" and then "no".
std::vector<int> label_order(const Settings& settings, int labels);
const MatrixWeight* stack_rows(WeightSet& weights, HostMatrix table, const std::vector<int>& rows);

}  // namespace tessera
