#include "kernels/sparse_attention/gpu/ranking.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/device/gpu/kernel_set.h"

namespace tessera::gpu {

// Works in groups of tokens whose scores fit the scratch, which also keeps most of them in L2.
void choose_rows(Stream& stream, void (*score)(Stream&, const Scoring&), Scoring scoring,
                 int32_t* rows, int32_t* counts) {
  Scores& scores = scoring.out;
  const int tokens = scoring.queries.rows;
  const int keys = scoring.batch.longest_sequence / scores.ratio;
  scores.data = static_cast<float*>(stream.scratch);
  scores.stride = round_up(std::max(keys, 1), kScorePadding);
  const int max_tokens = static_cast<int>(kMinScratchBytes / sizeof(float)) / scores.stride;
  if (max_tokens == 0)
    throw std::runtime_error(fmt::format("an indexer cannot rank {} keys", keys));
  const int group = ceil_div(tokens, ceil_div(tokens, max_tokens));
  for (int first = 0; first < tokens; first += group) {
    scores.first_row = first;
    scores.end_row = std::min(first + group, tokens);
    if (keys > scores.top) score(stream, scoring);
    choose_top(stream, scores, scoring.batch, rows, counts);
  }
}

}  // namespace tessera::gpu
