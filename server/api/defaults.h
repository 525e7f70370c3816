// What a request gets for the fields that it leaves out. The model's files and the command line
// replace these values, which are llama-server's.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace tessera {

struct RequestDefaults {
  double temperature = 0.8;
  int top_k = 40;
  double top_p = 0.95;
  double min_p = 0.05;
  double repeat_penalty = 1;
  int repeat_last_n = 64;         // -1: the whole sequence.
  double repetition_penalty = 1;  // Over the whole sequence. At most one of the two is not 1.
  double presence_penalty = 0;
  double frequency_penalty = 0;
  double top_n_sigma = -1;
  double typical_p = 1;
  double xtc_probability = 0;
  double xtc_threshold = 0.1;
  double dry_multiplier = 0;
  double dry_base = 1.75;
  int dry_allowed_length = 2;
  int dry_penalty_last_n = 64;  // -1: as far back as DRY can look.
  std::vector<std::string> dry_sequence_breakers = {"\n", ":", "\"", "*"};
  int64_t seed = -1;                      // Random.
  std::optional<int> max_tokens;          // Absent: the route's own. -1: no limit.
  std::optional<bool> thinking;           // Absent: as `template_variables` or the template say.
  int reasoning_budget = -1;              // In tokens. -1: no limit.
  std::string reasoning_budget_message;   // Ends reasoning that has used up its budget.
  std::string template_variables = "{}";  // A JSON object.
  std::map<std::string, std::string> fields;  // Any others: JSON, by the name of the field.
};

}  // namespace tessera
