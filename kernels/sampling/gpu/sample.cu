// Sampling and logprobs, as SampleRow defines them.
//
// Work      A block for each part of a row surveys it, which is all the work on the whole row. A
//           block for each row then combines the parts, and goes back only to the few cells that
//           can matter: see top_k.cuh and top_p.cuh. Rows with filters first choose their token
//           in the same way from a filtered copy of their scores: see filters.cuh.
// Numerics  Atomics add integers, so their order does not matter. No sum depends on other rows.
#include <algorithm>

#include "kernels/device/gpu/kernel_set.h"
#include "kernels/sampling/gpu/filters.cuh"
#include "kernels/sampling/gpu/sample.h"
#include "kernels/sampling/gpu/top_k.cuh"
#include "kernels/sampling/gpu/top_p.cuh"

namespace tessera::gpu {
namespace {

constexpr int kWholeCell = 16;  // Loads in flight, where little is done with each.

struct PartDraw {
  Candidate winner;
  float cell_bound;  // Of the noisy scores.
  float cell_mass;
};

// gumbel_noise() is at most -log(uniform_noise()), which is far cheaper, and close to it for a
// likely winner. So a thread nearly always needs the true noise of only one token.
GPU_INLINE PartDraw draw_in_part(const Logits& logits, const Distribution& scores) {
  const SampleRow& row = scores.row;
  float first = -INFINITY, second = -INFINITY, leading_score = 0, mass = 0;
  Token leader = -1;
  logits.each([&](Token token, float logit) {
    const float score = adjusted_score(row, token, logit);
    if (score < scores.cut) return;
    mass += scores.mass(score);
    const float bound = scores.exponent(score) - __logf(uniform_noise(row.seed, row.draw, token));
    second = fmaxf(second, fminf(first, bound));
    if (bound > first) first = bound, leader = token, leading_score = score;
  });
  const Candidate own = leader >= 0 ? candidate(scores.noisy(leader, leading_score), leader) : 0;
  const Candidate likely = block_reduce(own, Max{});
  const bool unsure = second >= score_of(likely) - kNoisySlack;
  return {block_reduce(unsure ? scores.own_draw(logits) : own, Max{}), first, mass};
}

GPU_INLINE void write_histogram(const Logits& logits, const Distribution& scores, float total,
                                int* mass_through) {
  __shared__ int bins[kMassBins];
  const bool has_bin = threadIdx.x < kMassBins;
  if (has_bin) bins[threadIdx.x] = 0;
  __syncthreads();
  const float scale = kHistogramMass / total;
  logits.each([&](Token token, float logit) {
    const float score = adjusted_score(scores.row, token, logit);
    const float weight = scores.mass(score) * scale + 0.5F;
    if (weight >= 1) atomicAdd(&bins[scores.mass_bin(score)], static_cast<int>(weight));
  });
  __syncthreads();
  const int own = has_bin ? bins[threadIdx.x] : 0;
  const int before = block_prefix<kSampleThreads>(own).before;
  if (has_bin) mass_through[threadIdx.x] = before + own;
}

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
    survey.best_logits[blockIdx.y][threadIdx.x] = score_of(own);
    float total = 0;
    logits.each([&](Token, float logit) { total += expf(logit - score_of(part.likeliest)); });
    part.logit_mass = block_reduce(total, Sum{});
  }
  if (adjusts_scores(row)) {
    own = logits.own_best([&](Token id, float logit) { return adjusted_score(row, id, logit); });
    part.best = block_reduce(own, Max{});
  }
  survey.best_scores[blockIdx.y][threadIdx.x] = score_of(own);
  if (draws(row) && !has_top_k(row, all.cols) && part.best != 0) {
    Distribution scores{row, score_of(part.best)};
    if (row.top_p >= 1) scores.apply_min_p();  // The row's cut can only be higher than the part's.
    const PartDraw draw = draw_in_part(logits, scores);
    survey.draw_bounds[blockIdx.y][threadIdx.x] = draw.cell_bound;
    part.drawn = draw.winner;
    if (row.top_p < 1) {
      part.score_mass = block_reduce(draw.cell_mass, Sum{});
      write_histogram(logits, scores, part.score_mass, survey.mass_through[blockIdx.y]);
    }
  }
  if (threadIdx.x == 0) survey.parts[blockIdx.y] = part;
}

// On AMD's cards, a whole SampleRow would leave too few scalar registers.
GPU_INLINE SampleRow in_vector_registers(SampleRow row) {
  row.history = nullptr;  // force_kernel() writes it.
  row.seed = pinned(row.seed);
  row.draw = pinned(row.draw);
  row.repeat_penalty = pinned(row.repeat_penalty);
  row.repeat_last_n = pinned(row.repeat_last_n);
  row.presence_penalty = pinned(row.presence_penalty);
  row.frequency_penalty = pinned(row.frequency_penalty);
  return row;
}

// Lane i of each warp has part i, or an empty one.
GPU_INLINE Token choose(const Logits& logits, const SampleRow& row, const Survey& survey,
                        const Part& part) {
  const Candidate best = warp_reduce(part.best, Max{});
  if (best == 0) return 0;  // Every token is banned.
  if (!draws(row) || score_of(best) == INFINITY) return token_of(best);
  if (!has_top_k(row, logits.count)) return TopPSampler(logits, row, survey, part, best).draw();
  const Candidate drawn = TopKSampler(logits, survey, {row, score_of(best)}).draw();
  return token_of(drawn != 0 ? drawn : best);
}

GPU_INLINE void report_logprobs(const Logits& logits, const Survey& survey, int alternatives,
                                Token chosen, const Part& part, SampleResult& result) {
  const float best = score_of(warp_reduce(part.likeliest, Max{}));
  // Lanes may round this sum differently, and any of them may report a token.
  const float total = warp_reduce(part.logit_mass * expf(score_of(part.likeliest) - best), Sum{});
  const float log_total = warp_reduce(logf(total), Max{});
  if (threadIdx.x == 0) result.logprob = logits.data[chosen] - best - log_total;
  if (alternatives == 0) return;
  find_likeliest(logits, survey, min(alternatives, kMaxTopLogprobs), [&](int rank, Candidate c) {
    result.top[rank] = {token_of(c), score_of(c) - best - log_total};
  });
}

__global__ void __launch_bounds__(kSampleThreads)
    sample_kernel(Tensor all, const SampleRow* rows, const Survey* surveys, SampleResult* results) {
  begin_kernel();
  const int parts = part_count(all.cols);
  const Logits logits = Logits::of(all, blockIdx.x, (1U << parts) - 1);
  const SampleRow row = in_vector_registers(resolved(rows[blockIdx.x]));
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
    record_sample(row, token, finite);
  }
  if (finite && row.logprobs >= 0)
    report_logprobs(logits, survey, row.logprobs, token, part, result);
}

__global__ void verify_kernel(VerifyOp op) {
  begin_kernel();
  verify_drafts(op, blockIdx.x * blockDim.x + threadIdx.x);
}

// The scratch memory after the surveys.
struct Filtered {
  static size_t row_bytes(int vocab) {
    return sizeof(SampleRow) + sizeof(SampleResult) + sizeof(float) * vocab;
  }

  SampleRow* rows;
  SampleResult* results;
  Tensor scores;

  GPU_INLINE float* scores_of(size_t row) const { return scores.data + row * scores.cols; }
};

// The grid is (row, part). A row without filters is forced, so its stale scores choose nothing.
__global__ void __launch_bounds__(kSampleThreads)
    score_kernel(Tensor all, const SampleRow* rows, Filtered filtered) {
  begin_kernel();
  const SampleRow row = resolved(rows[blockIdx.x]);
  if (threadIdx.x == 0 && blockIdx.y == 0) {
    SampleRow rest = after_filters(row);
    rest.forced = has_filters(row) ? -1 : 0;
    filtered.rows[blockIdx.x] = rest;
  }
  if (!has_filters(row)) return;
  float* scores = filtered.scores_of(blockIdx.x);
  Logits::of(all, blockIdx.x, 1U << blockIdx.y).each([&](Token token, float logit) {
    scores[token] = finite_score(adjusted_score(row, token, logit));
  });
}

__global__ void __launch_bounds__(kSampleThreads)
    dry_kernel(Tensor all, const SampleRow* rows, Filtered filtered) {
  begin_kernel();
  const SampleRow row = resolved(rows[blockIdx.x]);
  if (!has_filters(row) || row.history == nullptr) return;
  penalise_repetition(row, Logits::of(all, blockIdx.x, 0).data, filtered.scores_of(blockIdx.x),
                      all.cols);
}

__global__ void __launch_bounds__(kSampleThreads)
    filter_kernel(const SampleRow* rows, Filtered filtered) {
  begin_kernel();
  const SampleRow row = resolved(rows[blockIdx.x]);
  if (has_filters(row) && drops_tokens(row))
    drop_tokens(row, filtered.scores_of(blockIdx.x), filtered.scores.cols);
}

// Records each filtered row's winner, and leaves rows that are forced to it.
__global__ void __launch_bounds__(kWarp) force_kernel(const SampleRow* rows, Filtered filtered) {
  begin_kernel();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= filtered.scores.rows) return;
  SampleRow& row = filtered.rows[i] = rows[i];
  if (!has_filters(row)) return;
  row.forced = filtered.results[i].token;
  if (row.drafts < 0) record_winner(row, row.forced, true);
}

void sample_rows(Stream& stream, Tensor logits, const SampleRow* rows, SampleResult* results) {
  auto* surveys = static_cast<Survey*>(stream.scratch);
  stream.launch(survey_kernel, {dim3(logits.rows, part_count(logits.cols)), kSampleThreads}, logits,
                rows, surveys);
  stream.launch(sample_kernel, {dim3(logits.rows), kSampleThreads}, logits, rows, surveys, results);
}

// Returns rows of which those with filters have only their logprobs left to report.
const SampleRow* choose_filtered(Stream& stream, Tensor logits, const SampleRow* rows) {
  const int count = logits.rows;
  auto* own_rows = reinterpret_cast<SampleRow*>(static_cast<Survey*>(stream.scratch) + count);
  auto* results = reinterpret_cast<SampleResult*>(own_rows + count);
  const Filtered filtered{
      own_rows, results, {reinterpret_cast<float*>(results + count), count, logits.cols}};
  stream.launch(score_kernel, {dim3(count, part_count(logits.cols)), kSampleThreads}, logits, rows,
                filtered);
  stream.launch(dry_kernel, {dim3(count), kSampleThreads}, logits, rows, filtered);
  stream.launch(filter_kernel, {dim3(count), kSampleThreads}, rows, filtered);
  sample_rows(stream, filtered.scores, filtered.rows, filtered.results);
  stream.launch(force_kernel, {dim3(ceil_div(count, kWarp)), kWarp}, rows, filtered);
  return filtered.rows;
}

}  // namespace

void verify(Stream& stream, const VerifyOp& op) {
  stream.launch(verify_kernel, {dim3(ceil_div(op.count, kWarp)), kWarp}, op);
}

void sample(Stream& stream, const SampleOp& op) {
  static_assert(kMinScratchBytes / sizeof(Survey) >= 128, "a batch should take two launches");
  const size_t row_bytes = sizeof(Survey) + (op.filters ? Filtered::row_bytes(op.logits.cols) : 0);
  const auto most = static_cast<int>(kMinScratchBytes / row_bytes);
  for (int first = 0; first < op.logits.rows; first += most) {
    const Tensor some{op.logits.data + static_cast<size_t>(first) * op.logits.cols,
                      std::min(op.logits.rows - first, most), op.logits.cols};
    const SampleRow* rows = op.rows + first;
    sample_rows(stream, some, op.filters ? choose_filtered(stream, some, rows) : rows,
                op.results + first);
  }
}

}  // namespace tessera::gpu
