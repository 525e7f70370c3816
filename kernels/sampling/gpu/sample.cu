// Sampling and logprobs, as SampleRow defines them.
//
// Work      A block for each part of a row surveys it. A block for each row then combines the
//           parts, which is all that it takes without a filter. top_k, top_p and min_p go back to
//           the logits, but only to the cells whose best score can pass.
// Numerics  Histograms add integers, so the order of their atomics does not matter.
#include <algorithm>

#include "kernels/device/gpu/kernel_set.h"
#include "kernels/sampling/gpu/sample.h"
#include "kernels/sampling/gpu/sample_logits.cuh"
#include "kernels/sampling/scores.h"

namespace tessera::gpu {
namespace {

constexpr int kWholeCell = 16;  // Loads in flight, where little is done with each.
constexpr float kTotalMass = 0x1p31F;
// gumbel_noise() spans less than this, so a token that far behind the best cannot win.
constexpr float kHopeless = -26;

// Masses are relative to the part's own best. Only what a row needs is filled in.
struct Part {
  Candidate likeliest;  // By its logit.
  Candidate best;       // By its score.
  Candidate drawn;      // If there is no filter.
  float logit_mass, score_mass;
  bool finite;
};

struct Survey {
  Part parts[kMaxParts];
  float cell_bests[kMaxParts][kSampleThreads];
};

GPU_INLINE bool draws(const SampleRow& row) { return row.forced < 0 && row.temperature != 0; }
GPU_INLINE bool has_top_k(const SampleRow& row, int vocab) {
  return row.top_k > 0 && row.top_k < vocab;
}
GPU_INLINE bool has_filter(const SampleRow& row, int vocab) {
  return has_top_k(row, vocab) || row.top_p < 1 || row.min_p > 0;
}

// A row's scores at its temperature, relative to `best`, of which those below `cut` are out.
struct Distribution {
  const SampleRow& row;
  float best;
  float cut = best + kHopeless * row.temperature;

  GPU_INLINE float exponent(float score) const { return (score - best) / row.temperature; }
  GPU_INLINE float mass(float score) const { return score >= cut ? __expf(exponent(score)) : 0; }
  GPU_INLINE float noisy(Token token, float score) const {
    return exponent(score) + gumbel_noise(row.seed, row.draw, token);
  }

  GPU_INLINE float total_mass(const Logits& logits) const {
    float total = 0;
    logits.each(
        [&](Token token, float logit) { total += mass(adjusted_score(row, token, logit)); });
    return block_reduce(total, Sum{});
  }

  GPU_INLINE Candidate draw(const Logits& logits, float min_exponent = -INFINITY) const {
    const Candidate own = logits.own_best([&](Token token, float logit) {
      const float score = adjusted_score(row, token, logit);
      return score < cut || exponent(score) < min_exponent ? -INFINITY : noisy(token, score);
    });
    return block_reduce(own, Max{});
  }
};

// The grid is (row, part).
__global__ void __launch_bounds__(kSampleThreads)
    survey_kernel(Tensor all, const SampleRow* rows, Survey* surveys) {
  begin_kernel();
  const Logits logits = Logits::of(all, blockIdx.x, 1U << blockIdx.y);
  const SampleRow row = resolved(rows[blockIdx.x]);
  Survey& survey = surveys[blockIdx.x];

  float poison = 0;  // NaN once a logit is not finite.
  Candidate own = logits.own_best<kWholeCell>([&](Token /*token*/, float logit) {
    poison = fmaf(logit, 0, poison);
    return logit;
  });
  Part part{.finite = __syncthreads_and(poison == 0) != 0};
  part.best = part.likeliest = block_reduce(own, Max{});
  if (row.logprobs >= 0) {
    float total = 0;
    logits.each([&](Token, float logit) { total += expf(logit - score_of(part.likeliest)); });
    part.logit_mass = block_reduce(total, Sum{});
  }
  if (adjusts_scores(row)) {
    own = logits.own_best([&](Token id, float logit) { return adjusted_score(row, id, logit); });
    part.best = block_reduce(own, Max{});
  }
  survey.cell_bests[blockIdx.y][threadIdx.x] = score_of(own);
  if (draws(row) && part.best != 0) {
    const Distribution scores{row, score_of(part.best)};
    if (!has_filter(row, all.cols)) part.drawn = scores.draw(logits);
    if (row.top_p < 1 && !has_top_k(row, all.cols)) part.score_mass = scores.total_mass(logits);
  }
  if (threadIdx.x == 0) survey.parts[blockIdx.y] = part;
}

// Applies a row's filters, dropping cells as the cut rises.
class Sieve {
 public:
  GPU_INLINE Sieve(const Logits& logits, const Survey& survey, const Distribution& scores)
      : logits_(logits), survey_(survey), scores_(scores) {}

  // `total` is the mass of all tokens, unless there is a top_k.
  GPU_INLINE Candidate draw(float total) {
    const SampleRow& row = scores_.row;
    const float min_exponent = row.min_p > 0 ? logf(row.min_p) : -INFINITY;
    keep_cells([&](float score) {
      own_best_ = fmaxf(own_best_, score);
      return score >= scores_.cut;
    });
    const bool top_k = has_top_k(row, logits_.count);
    if (top_k) raise_cut(row.top_k, [&](float score) -> uint32_t { return score >= scores_.cut; });
    if (row.top_p < 1) {
      const float scale = kTotalMass / (top_k ? scores_.total_mass(logits_) : total);
      raise_cut(static_cast<uint32_t>(fmaxf(row.top_p * kTotalMass, 1)), [&](float score) {
        return static_cast<uint32_t>(scores_.mass(score) * scale + 0.5F);
      });
    }
    keep_cells([&](float score) {
      return score >= scores_.cut && scores_.exponent(score) >= min_exponent;
    });
    return scores_.draw(logits_, min_exponent);
  }

 private:
  template <class Passes>
  GPU_INLINE void keep_cells(Passes passes) {
    const int last = part_count(logits_.count) - 1;
#pragma unroll
    for (int part = 0; part < kMaxParts; ++part)
      if (!passes(survey_.cell_bests[min(part, last)][threadIdx.x])) logits_.cells &= ~(1U << part);
  }

  // The threads' bests are only some of the tokens, so their cut is no higher than the true one.
  template <class Weigh>
  GPU_INLINE void raise_cut(uint32_t wanted, Weigh weigh) {
    const auto raise = [&](auto offer) {
      scores_.cut = fmaxf(scores_.cut, find_cut(wanted, offer));
    };
    raise([&](auto add) { add(own_best_, weigh(own_best_)); });
    keep_cells([&](float score) { return score >= scores_.cut; });
    raise([&](auto add) {
      logits_.each([&](Token token, float logit) {
        const float score = adjusted_score(scores_.row, token, logit);
        add(score, weigh(score));
      });
    });
  }

  Logits logits_;
  const Survey& survey_;
  Distribution scores_;
  float own_best_ = -INFINITY;
};

// Lane i of each warp has part i, or an empty one.
GPU_INLINE Token choose(const Logits& logits, const SampleRow& row, const Survey& survey,
                        const Part& part) {
  const Candidate best = warp_reduce(part.best, Max{});
  if (best == 0) return 0;  // Every token is banned.
  if (!draws(row) || score_of(best) == INFINITY) return token_of(best);
  const Distribution scores{row, score_of(best)};
  if (has_filter(row, logits.count)) {
    const float total = warp_reduce(part.score_mass * scores.mass(score_of(part.best)), Sum{});
    const Candidate drawn = Sieve(logits, survey, scores).draw(total);
    return token_of(drawn != 0 ? drawn : best);
  }
  const Token token = part.drawn != 0 ? token_of(part.drawn) : token_of(best);
  const float score = adjusted_score(row, token, logits.data[token]);
  return token_of(warp_reduce(candidate(scores.noisy(token, score), token), Max{}));
}

GPU_INLINE void report_logprobs(const Logits& logits, int alternatives, Token chosen,
                                const Part& part, SampleResult& result) {
  const float best = score_of(warp_reduce(part.likeliest, Max{}));
  const float log_total =
      logf(warp_reduce(part.logit_mass * expf(score_of(part.likeliest) - best), Sum{}));
  if (threadIdx.x == 0) result.logprob = logits.data[chosen] - best - log_total;
  if (alternatives == 0) return;
  Candidate own = logits.own_best<kWholeCell>([](Token /*token*/, float logit) { return logit; });
  for (int i = 0; i < min(alternatives, logits.count); ++i) {
    const Candidate next = block_reduce(own, Max{});
    if (threadIdx.x == 0) result.top[i] = {token_of(next), score_of(next) - best - log_total};
    // All threads look for the runner-up among its owner's tokens.
    const int owner = token_of(next) % kSampleThreads;
    Candidate runner_up = 0;
    for (Token token = owner + threadIdx.x * kSampleThreads; token < logits.count;
         token += kSampleThreads * kSampleThreads)
      if (const Candidate other = candidate(logits.data[token], token); other < next)
        runner_up = Max{}(runner_up, other);
    runner_up = block_reduce(runner_up, Max{});
    if (threadIdx.x == owner) own = runner_up;
  }
}

__global__ void __launch_bounds__(kSampleThreads)
    sample_kernel(Tensor all, const SampleRow* rows, const Survey* surveys, SampleResult* results) {
  begin_kernel();
  const int parts = part_count(all.cols);
  const Logits logits = Logits::of(all, blockIdx.x, (1U << parts) - 1);
  const SampleRow row = resolved(rows[blockIdx.x]);
  const Survey& survey = surveys[blockIdx.x];
  const Part part = lane_id() < parts ? survey.parts[lane_id()] : Part{.finite = true};
  SampleResult& result = results[blockIdx.x];

  const bool finite = __syncthreads_and(part.finite);
  const Token token = !finite           ? 0
                      : row.forced >= 0 ? row.forced
                                        : choose(logits, row, survey, part);
  __syncthreads();  // The penalties have been read.
  if (threadIdx.x == 0) {
    result.token = token;
    result.finite = finite;
    result.logprob = 0;
    if (records_at_once(row)) record_winner(row, token, finite);
  }
  if (finite && row.logprobs >= 0) report_logprobs(logits, row.logprobs, token, part, result);
}

__global__ void verify_kernel(VerifyOp op) {
  begin_kernel();
  verify_drafts(op, blockIdx.x * blockDim.x + threadIdx.x);
}

}  // namespace

void verify(Stream& stream, const VerifyOp& op) {
  stream.launch(verify_kernel, {dim3(ceil_div(op.count, kWarp)), kWarp}, op);
}

void sample(Stream& stream, Tensor logits, const SampleRow* rows, SampleResult* results) {
  constexpr int kMaxRows = kMinScratchBytes / sizeof(Survey);
  auto* surveys = static_cast<Survey*>(stream.scratch);
  for (int first = 0; first < logits.rows; first += kMaxRows) {
    const Tensor some{logits.data + static_cast<size_t>(first) * logits.cols,
                      std::min(logits.rows - first, kMaxRows), logits.cols};
    stream.launch(survey_kernel, {dim3(some.rows, part_count(some.cols)), kSampleThreads}, some,
                  rows + first, surveys);
    stream.launch(sample_kernel, {dim3(some.rows), kSampleThreads}, some, rows + first, surveys,
                  results + first);
  }
}

}  // namespace tessera::gpu
