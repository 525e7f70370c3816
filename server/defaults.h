// What a request gets for the fields that it leaves out. The command line sets these.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tessera {

struct RequestDefaults {
  double temperature = 1;
  int top_k = 0;
  double top_p = 1;
  double min_p = 0;
  double repeat_penalty = 1;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  int64_t seed = -1;                      // Random.
  std::optional<int> max_tokens;          // Absent: the route's own. -1: no limit.
  std::optional<bool> thinking;           // Absent: as `template_variables` or the template say.
  std::string template_variables = "{}";  // A JSON object.
};

}  // namespace tessera
