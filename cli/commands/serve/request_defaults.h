// Settles the defaults of requests: a flag comes first, then the model's files, then
// llama-server's.
#pragma once

#include <optional>

#include "server/api/defaults.h"
#include "weights/model_files.h"

namespace tessera {
struct ServedModel;
}

namespace tessera::cli {

struct DefaultFlags {
  std::optional<double> temperature, top_p, min_p;
  std::optional<double> repeat_penalty, presence_penalty, frequency_penalty;
  std::optional<double> xtc_probability, xtc_threshold;
  std::optional<int> top_k, repeat_last_n;
  RequestDefaults others;  // For the settings that no model file has.
};

// Logs the sampling settings in force, and where each is from.
RequestDefaults settle_defaults(const DefaultFlags& flags, const ModelFiles& files);
// Throws if they would have every request refused, as with a grammar that does not parse.
void check_default_fields(const ServedModel& model);

}  // namespace tessera::cli
