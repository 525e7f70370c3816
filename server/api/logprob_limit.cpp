#include "server/api/logprob_limit.h"

#include <fmt/format.h>

#include <algorithm>

#include "server/api/common_fields.h"
#include "server/api_error.h"
#include "server/limits.h"

namespace tessera {

void limit_logprobs(Request& work, const ServedModel& model) {
  const int alternatives = work.sampling.logprobs;
  if (alternatives < 0) return;
  const int choices = static_cast<int>(work.prompts.size()) * work.choices;
  const int share = std::min(kMaxScoredTokens, kMaxScoredEntries / (1 + alternatives)) / choices;
  if (work.max_tokens <= share || model.context() <= static_cast<size_t>(share)) return;
  if (work.max_tokens != kNoTokenLimit && work.max_tokens != model.defaults.max_tokens)
    throw ApiError(400,
                   fmt::format("With logprobs, {} alternatives and {} choices, 'max_tokens' may be "
                               "at most {} unless the reply is streamed.",
                               alternatives, choices, share),
                   "max_tokens");
  work.max_tokens = share;
}

}  // namespace tessera
