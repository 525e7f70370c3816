// Mamba-2's scan in prefill.
//
// Work      A block walks its span's tokens in order, for 32 rows of S. A thread keeps four rows x
//           eight columns, so that each B and C that it reads serves four rows. Tokens come through
//           shared memory, 16 at a time and one round ahead.
// Numerics  f32. Each token's arithmetic is its own, so chunking changes no bit.
// Roofline  Bound by three FMAs for each entry of S and token. It uses no matrix instructions.
#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/linear_attention/gpu/recurrent.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kRowLanes = 16;  // That share four rows.
constexpr int kQuads = kThreads / kRowLanes;
constexpr int kBlockRows = 4 * kQuads;
constexpr int kTokens = kThreads / kQuads;
constexpr int kChunks = kMambaStateSize / 4;

struct Round {
  float4 b_and_c[kTokens][2 * kChunks];
  float4 x[kTokens][kQuads];  // Times dt.
  float decay[kTokens][kQuads];
};

class BlockScan {
 public:
  GPU_INLINE BlockScan(const MambaPass& pass, const SpanPlace& span)
      : pass_(pass), span_(span), first_col_(blockIdx.x * kBlockRows) {}

  GPU_INLINE void restore(int state_slot) {
    each_chunk(state_slot, [](float4& s, const float* kept) { s = load<float4>(kept); });
  }
  GPU_INLINE void save(int state_slot) {
    each_chunk(state_slot, [](const float4& s, float* kept) { store(kept, s); });
  }

  // The span's tokens in [first, end).
  GPU_INLINE void run(int first, int end) {
    __shared__ Round rounds[2];
    Fetched next = fetch(rounds[0], first, end);
    for (int slot = 0; first < end; first += kTokens, slot ^= 1) {
      stage(rounds[slot], next);
      await_copies<0>();
      __syncthreads();
      if (first + kTokens < end) next = fetch(rounds[slot ^ 1], first + kTokens, end);
      // With no store between them, one token's sums are reduced under the next one's FMAs.
      float results[kTokens];
#pragma unroll
      for (int token = 0; token < kTokens; ++token) results[token] = advance(rounds[slot], token);
#pragma unroll
      for (int token = 0; token < kTokens; ++token)
        if (lane() % 4 == token % 4 && first + token < end)
          pass_.results(span_.row + first + token)[first_col_ + 4 * quad() + lane() / 4] =
              results[token];
    }
    __syncthreads();
  }

 private:
  // One token's x and dt, for four rows.
  struct Fetched {
    float4 x;
    float step, decay_rate;
  };

  GPU_INLINE static int quad() { return threadIdx.x / kRowLanes; }
  GPU_INLINE static int lane() { return threadIdx.x % kRowLanes; }

  template <class Visit>
  GPU_INLINE void each_chunk(int state_slot, Visit visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      visit(s_[i / 2][i % 2], pass_.memory(state_slot, first_col_ + 4 * quad() + i / 2) +
                                  4 * (i % 2 * kRowLanes + lane()));
  }

  // Tokens past the end repeat the last with a dt of zero, which leaves S as it is.
  GPU_INLINE Fetched fetch(Round& round, int first, int end) const {
    const auto inputs = [&](int token) {
      return pass_.inputs(span_.row + min(first + token, end - 1));
    };
    const int col = first_col_ + threadIdx.x % kQuads * 4, head = col / pass_.shape().head_size;
    const int chunk = threadIdx.x % (2 * kChunks);
    const int from =
        (chunk < kChunks ? pass_.b_column(head) : pass_.c_column(head)) + chunk % kChunks * 4;
#pragma unroll
    for (int token = threadIdx.x / (2 * kChunks), i = 0; i < kTokens / 2; ++i, token += 2)
      copy_async(&round.b_and_c[token][chunk], inputs(token) + from);
    commit_copies();
    const int token = threadIdx.x / kQuads;
    return {load<float4>(inputs(token) + col),
            first + token < end ? inputs(token)[pass_.step_column(head)] : 0,
            pass_.layer.decay_rate[head]};
  }

  GPU_INLINE static void stage(Round& round, const Fetched& own) {
    const auto [x, step, decay_rate] = own;
    const int token = threadIdx.x / kQuads, index = threadIdx.x % kQuads;
    round.x[token][index] = {step * x.x, step * x.y, step * x.z, step * x.w};
    round.decay[token][index] = expf(decay_rate * step);
  }

  // Returns S C for row lane() / 4 of the thread's four.
  GPU_INLINE float advance(const Round& round, int token) {
    const float4 four = round.x[token][quad()];
    const float x[] = {four.x, four.y, four.z, four.w}, decay = round.decay[token][quad()];
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 b = round.b_and_c[token][i * kRowLanes + lane()];
      const float4 c = round.b_and_c[token][kChunks + i * kRowLanes + lane()];
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        float4& s = s_[row][i];
        s = {fmaf(x[row], b.x, decay * s.x), fmaf(x[row], b.y, decay * s.y),
             fmaf(x[row], b.z, decay * s.z), fmaf(x[row], b.w, decay * s.w)};
        sums[row] = fmaf(s.w, c.w, fmaf(s.z, c.z, fmaf(s.y, c.y, fmaf(s.x, c.x, sums[row]))));
      }
    }
    // Lanes trade the rows that they give up, so four sums take five shuffles.
    const auto trade = [](float low, float high, int mask) {
      const bool upper = (lane() & mask) != 0;
      return (upper ? high : low) + shuffle_xor(upper ? low : high, mask);
    };
    return warp_reduce<4>(trade(trade(sums[0], sums[2], 8), trade(sums[1], sums[3], 8), 4), Sum{});
  }

  const MambaPass& pass_;
  const SpanPlace& span_;
  const int first_col_;
  float4 s_[4][2] = {};
};

// The grid is (rows of S, span).
__global__ void __launch_bounds__(kThreads)
    mamba_prefill_kernel(MambaPass pass, const SpanPlace* spans,
                         const StateCheckpoint* checkpoints) {
  await_inputs();  // The next kernel does not start early, as it would wait for long.
  const SpanPlace span = spans[blockIdx.y];
  BlockScan scan(pass, span);
  if (span.position > 0) scan.restore(span.state);
  for (int token = 0, checkpoint = span.first_checkpoint; checkpoint <= span.end_checkpoint;
       ++checkpoint) {
    const StateCheckpoint stop = checkpoint < span.end_checkpoint
                                     ? checkpoints[checkpoint]
                                     : StateCheckpoint{span.position + span.tokens, span.state};
    scan.run(token, stop.position - span.position);
    scan.save(stop.state_slot);
    token = stop.position - span.position;
  }
}

}  // namespace

bool try_mamba_prefill(Stream& stream, const MambaPass& pass, const BatchView& batch) {
  const MambaShape& shape = pass.shape();
  if (shape.width() / shape.groups % kBlockRows != 0) return false;
  stream.note("mamba/prefill");
  stream.launch(mamba_prefill_kernel,
                {dim3(shape.width() / kBlockRows, batch.span_count), kThreads}, pass, batch.spans,
                batch.checkpoints);
  return true;
}

}  // namespace tessera::gpu
