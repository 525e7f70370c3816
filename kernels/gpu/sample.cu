// Sampling and logprobs, as SampleRow defines them.
//
// Work      One block for each row, in a few passes over logits that L2 still holds. Greedy
//           decoding takes one. top_k and top_p each find their cut by radix selection: no sort.
// Numerics  Histograms add integers, so the order of their atomics does not matter.
#include "kernels/gpu/intrinsics.cuh"
#include "kernels/gpu/rowwise.h"
#include "kernels/sampling.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr float kTotalMass = 0x1p31F;
// gumbel_noise() spans less than this, so a token that far behind the best cannot win.
constexpr float kHopeless = -26;

// Orders like the float it is made from.
GPU_INLINE uint32_t rank_of(float score) {
  const auto bits = bits_as<uint32_t>(score + 0.0F);  // -0 ties with 0.
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

GPU_INLINE float score_of(uint32_t rank) {
  return bits_as<float>(rank >> 31 ? rank & 0x7fffffff : ~rank);
}

// A score and its token, ordered by score and then by lowest id.
using Candidate = unsigned long long;

GPU_INLINE Candidate candidate(float score, Token token) {
  return Candidate{rank_of(score)} << 32 | ~static_cast<uint32_t>(token);
}
GPU_INLINE Token token_of(Candidate c) { return static_cast<Token>(~static_cast<uint32_t>(c)); }
GPU_INLINE float score_of(Candidate c) { return score_of(static_cast<uint32_t>(c >> 32)); }

struct Logits {
  const float* data;
  int count;

  // Calls visit(token, logit) for this thread's share, in order of id.
  template <class Visit>
  GPU_INLINE void each(Visit visit) const {
    constexpr int kBatch = 16;  // Loads in flight.
    int token = threadIdx.x;
    for (; token + (kBatch - 1) * kThreads < count; token += kBatch * kThreads) {
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = data[token + i * kThreads];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(token + i * kThreads, batch[i]);
    }
    for (; token < count; token += kThreads) visit(token, data[token]);
  }

  // This thread's best by score(token, logit).
  template <class Score>
  GPU_INLINE Candidate own_best(Score score) const {
    float best = -INFINITY;
    Token winner = threadIdx.x;
    each([&](Token token, float logit) {
      const float value = score(token, logit);
      if (value > best) best = value, winner = token;
    });
    return winner < count ? candidate(best, winner) : 0;
  }
};

// The highest score such that the tokens at or above it weigh at least `wanted`; -infinity if none.
template <class Weigh>
GPU_INLINE float find_cut(const Logits& logits, const SampleRow& row, uint32_t wanted,
                          Weigh weigh) {
  constexpr int kBits = 8;
  __shared__ uint32_t bins[1 << kBits];
  uint32_t prefix = 0;
#pragma unroll 1
  for (int shift = 32 - kBits; shift >= 0; shift -= kBits) {
    __syncthreads();
    if (threadIdx.x < 1 << kBits) bins[threadIdx.x] = 0;
    __syncthreads();
    logits.each([&](Token token, float logit) {
      const float score = adjusted_score(row, token, logit);
      const uint32_t digits = rank_of(score) >> shift;
      if (digits >> kBits != prefix) return;
      if (const uint32_t weight = weigh(score)) atomicAdd(&bins[digits % (1 << kBits)], weight);
    });
    __syncthreads();
    int bin = (1 << kBits) - 1;
    for (; bin >= 0 && bins[bin] < wanted; --bin) wanted -= bins[bin];
    if (bin < 0) return -INFINITY;
    prefix = prefix << kBits | bin;
  }
  return score_of(prefix);
}

GPU_INLINE Token draw(const Logits& logits, const SampleRow& row, float best) {
  const auto exponent = [&](float score) { return (score - best) / row.temperature; };
  float cut = best + kHopeless * row.temperature;
  if (row.top_k > 0 && row.top_k < logits.count)
    cut = fmaxf(cut, find_cut(logits, row, row.top_k,
                              [&](float score) -> uint32_t { return score >= cut; }));
  if (row.top_p < 1) {
    const auto mass = [&](float score) { return score >= cut ? __expf(exponent(score)) : 0; };
    float total = 0;
    logits.each(
        [&](Token token, float logit) { total += mass(adjusted_score(row, token, logit)); });
    const float scale = kTotalMass / block_reduce(total, Sum{});
    const auto wanted = static_cast<uint32_t>(fmaxf(row.top_p * kTotalMass, 1));
    cut = fmaxf(cut, find_cut(logits, row, wanted, [&](float score) {
                  return static_cast<uint32_t>(mass(score) * scale + 0.5F);
                }));
  }
  const float least_exponent = row.min_p > 0 ? logf(row.min_p) : -INFINITY;
  const Candidate own = logits.own_best([&](Token token, float logit) {
    const float score = adjusted_score(row, token, logit);
    if (score < cut || exponent(score) < least_exponent) return -INFINITY;
    return exponent(score) + gumbel_noise(row.seed, row.draw, token);
  });
  return token_of(block_reduce(own, Max{}));
}

// `own` is this thread's best logit and `best` the block's.
GPU_INLINE void report_logprobs(const Logits& logits, int alternatives, Token chosen, Candidate own,
                                float best, SampleResult& result) {
  float total = 0;
  logits.each([&](Token /*token*/, float logit) { total += expf(logit - best); });
  const float log_total = logf(block_reduce(total, Sum{}));
  if (threadIdx.x == 0) result.logprob = logits.data[chosen] - best - log_total;
  for (int i = 0; i < min(alternatives, logits.count); ++i) {
    const Candidate next = block_reduce(own, Max{});
    if (next != own) continue;
    result.top[i] = {token_of(next), score_of(next) - best - log_total};
    own = logits.own_best([&](Token token, float logit) {
      return candidate(logit, token) < next ? logit : -INFINITY;
    });
  }
}

__global__ void __launch_bounds__(kThreads)
    sample_kernel(Tensor all, const SampleRow* rows, SampleResult* results) {
  begin_kernel();
  const Logits logits{all.data + static_cast<size_t>(blockIdx.x) * all.cols, all.cols};
  const SampleRow row = rows[blockIdx.x];
  SampleResult& result = results[blockIdx.x];

  float poison = 0;  // NaN once a logit is not finite.
  const Candidate own = logits.own_best([&](Token /*token*/, float logit) {
    poison = fmaf(logit, 0, poison);
    return logit;
  });
  const bool finite = __syncthreads_and(poison == 0);
  const Candidate likeliest = block_reduce(own, Max{});

  Token token = finite ? row.forced : 0;
  if (token < 0) {
    Candidate best = likeliest;
    if (row.bias != nullptr || row.counts != nullptr || row.allowed != nullptr)
      best = block_reduce(
          logits.own_best([&](Token id, float logit) { return adjusted_score(row, id, logit); }),
          Max{});
    const bool greedy = row.temperature == 0 || score_of(best) == -INFINITY;
    token = greedy ? token_of(best) : draw(logits, row, score_of(best));
  }
  if (threadIdx.x == 0) {
    result.token = token;
    result.finite = finite;
    result.logprob = 0;
    if (row.forced < 0 && row.chosen != nullptr) *row.chosen = token;
    if (row.forced < 0 && finite && row.counts != nullptr) ++row.counts[token];
  }
  if (finite && row.logprobs >= 0)
    report_logprobs(logits, row.logprobs, token, own, score_of(likeliest), result);
}

}  // namespace

void sample(Queue& queue, Tensor logits, const SampleRow* rows, SampleResult* results) {
  queue.launch(sample_kernel, {dim3(logits.rows), kThreads}, logits, rows, results);
}

}  // namespace tessera::gpu
