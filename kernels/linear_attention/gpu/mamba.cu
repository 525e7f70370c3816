// Mamba-2 in four portable kernels: the convolution, the scan, the gated norm, and the state.
//
// Work      In decode's scan, eight lanes keep one row of S in registers and walk their span's
//           tokens in order. Prefill's is in mamba_prefill.cu.
// Numerics  f32 throughout. A token's arithmetic is the same for any chunking.
// Roofline  Decode is bound by memory: it reads and writes S once.
#include "kernels/linear_attention/gpu/recurrent.h"
#include "kernels/norm/gpu/norm.cuh"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kRowLanes = 8;
constexpr int kQuads = kMambaStateSize / kRowLanes / 4;  // A lane's float4s of S, B or C.
constexpr int kPrefetchedTokens = 16;

GPU_INLINE void advance(const MambaPass& pass, const SpanPlace& span, int col,
                        const StateCheckpoint* checkpoints) {
  pass.advance(span, col, checkpoints + span.first_checkpoint,
               span.end_checkpoint - span.first_checkpoint);
}

// The grid is (token, columns). If every span is one token, it also advances the convolution.
template <bool kLoneTokens>
__global__ void __launch_bounds__(kThreads, 4)
    mamba_prepare_kernel(MambaPass pass, BatchView batch) {
  // A long scan's blocks, if they started early, would crowd the first multiprocessors with room.
  if (kLoneTokens) start_next_kernel();
  await_inputs();
  const SpanPlace span = batch.spans[batch.rows[blockIdx.x].span];
  for (int col = blockIdx.y * kThreads + threadIdx.x; col < pass.input_columns();
       col += gridDim.y * kThreads) {
    pass.prepare(span, blockIdx.x, col);
    if (kLoneTokens) advance(pass, span, col, batch.checkpoints);
  }
}

// A lane's share of one row of S.
class RowScan {
 public:
  struct Token {
    float4 b[kQuads], c[kQuads];
    float x, step;
  };

  GPU_INLINE RowScan(const MambaPass& pass, int col)
      : pass_(pass),
        col_(col),
        head_(col / pass.shape().head_size),
        b_(pass.b_column(head_)),
        c_(pass.c_column(head_)),
        decay_rate_(pass.layer.decay_rate[head_]) {}

  GPU_INLINE void restore(int state_slot) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) s_[i] = load<float4>(pass_.memory(state_slot, col_) + own(i));
  }

  GPU_INLINE void save(int state_slot) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) store(pass_.memory(state_slot, col_) + own(i), s_[i]);
  }

  GPU_INLINE Token read(const float* inputs) const {
    Token token;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      token.b[i] = load<float4>(inputs + b_ + own(i));
      token.c[i] = load<float4>(inputs + c_ + own(i));
    }
    token.x = inputs[col_];
    token.step = inputs[pass_.step_column(head_)];
    return token;
  }

  // The row's eight lanes cover B and C, in lines of 128 bytes.
  GPU_INLINE void prefetch_token(const float* inputs) const {
    const int lane = threadIdx.x % kRowLanes;
    prefetch(inputs + (lane < kQuads ? b_ : c_) + lane % kQuads * 4 * kRowLanes);
    prefetch(inputs + (lane == 0 ? col_ : pass_.step_column(head_)));
  }

  // Returns the row's S C.
  GPU_INLINE float advance(const Token& token) {
    const float decay = expf(decay_rate_ * token.step), x = token.step * token.x;
    float sums[kQuads];
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 b = token.b[i], c = token.c[i];
      float4& s = s_[i];
      s = {fmaf(x, b.x, decay * s.x), fmaf(x, b.y, decay * s.y), fmaf(x, b.z, decay * s.z),
           fmaf(x, b.w, decay * s.w)};
      sums[i] = fmaf(s.w, c.w, fmaf(s.z, c.z, fmaf(s.y, c.y, s.x * c.x)));
    }
    static_assert(kQuads == 4);
    return warp_reduce<kRowLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum{});
  }

 private:
  GPU_INLINE static int own(int quad) { return 4 * (quad * kRowLanes + threadIdx.x % kRowLanes); }

  const MambaPass& pass_;
  const int col_, head_, b_, c_;
  const float decay_rate_;
  float4 s_[kQuads] = {};
};

// The grid is (columns, span). A warp has four columns, so it returns as a whole.
__global__ void __launch_bounds__(kThreads)
    mamba_scan_kernel(MambaPass pass, const SpanPlace* spans, const StateCheckpoint* checkpoints) {
  begin_kernel();
  const SpanPlace span = spans[blockIdx.y];
  const int col = (blockIdx.x * kThreads + threadIdx.x) / kRowLanes;
  if (col >= pass.shape().width() || span.tokens == 0) return;
  RowScan scan(pass, col);
  if (span.position > 0) scan.restore(span.state);
  for (int draft = 0; draft < span.accepted_drafts; ++draft)
    scan.advance(scan.read(pass.logged_inputs(span, draft)));

  const auto inputs = [&](int token) {
    return pass.inputs(span.row + min(token, span.tokens - 1));
  };
  RowScan::Token next = scan.read(inputs(0));
  const int certain = certain_tokens(span);
  // Each round runs up to a checkpoint, the drafts or the span's end.
  for (int token = 0, checkpoint = span.first_checkpoint; token < span.tokens; ++checkpoint) {
    const StateCheckpoint stop = checkpoint < span.end_checkpoint
                                     ? checkpoints[checkpoint]
                                     : StateCheckpoint{span.position + certain, span.state};
    const bool saves = checkpoint <= span.end_checkpoint;
    for (const int end = saves ? stop.position - span.position : span.tokens; token < end;
         ++token) {
      const RowScan::Token own = next;
      next = scan.read(inputs(token + 1));
      scan.prefetch_token(inputs(token + kPrefetchedTokens));
      const float result = scan.advance(own);
      if (threadIdx.x % kRowLanes == 0) pass.results(span.row + token)[col] = result;
    }
    if (saves) scan.save(stop.state_slot);
  }
}

__global__ void __launch_bounds__(RowShare::kMaxThreads)
    mamba_norm_kernel(MambaPass pass, HalfRows out) {
  __shared__ float gains[kMaxMambaGroups];
  begin_kernel();
  const int row = blockIdx.x, size = pass.shape().width() / pass.shape().groups;
  float* values = pass.results(row);
#pragma unroll 4
  for (int col = threadIdx.x; col < pass.shape().width(); col += blockDim.x)
    values[col] = pass.gated(row, col);
  __syncthreads();
  for (int group = warp_id(); group < pass.shape().groups; group += blockDim.x / kWarp) {
    float squares = 0;
#pragma unroll 8
    for (int col = group * size + lane_id(); col < (group + 1) * size; col += kWarp)
      squares = fmaf(values[col], values[col], squares);
    gains[group] = norm_gain(pass.layer.norm, warp_reduce(squares, Sum{}), size);
  }
  __syncthreads();
  store_row(out, row, pass.shape().width(), [&](int col) {
    return values[col] * gains[col / 4 * 4 / size] * pass.layer.norm.weight[col];
  });
}

// The grid is (span, columns).
__global__ void __launch_bounds__(kThreads)
    mamba_state_kernel(MambaPass pass, const SpanPlace* spans, const StateCheckpoint* checkpoints) {
  begin_kernel();
  const SpanPlace span = spans[blockIdx.x];
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col < pass.input_columns()) advance(pass, span, col, checkpoints);
}

}  // namespace

void run_mamba(Stream& stream, const MambaPass& pass, const BatchView& batch, const HalfRows& out) {
  const int ranges = ceil_div(pass.input_columns(), kThreads);
  constexpr int kPrefillColumns = 8;  // For each thread.
  stream.launch(
      batch.longest_span == 1 ? mamba_prepare_kernel<true> : mamba_prepare_kernel<false>,
      {dim3(out.rows, stream.decodes() ? ranges : ceil_div(ranges, kPrefillColumns)), kThreads},
      pass, batch);
  if (stream.decodes() || !try_mamba_prefill(stream, pass, batch))
    stream.launch(
        mamba_scan_kernel,
        {dim3(ceil_div(pass.shape().width() * kRowLanes, kThreads), batch.span_count), kThreads},
        pass, batch.spans, batch.checkpoints);
  stream.launch(mamba_norm_kernel, {dim3(out.rows), RowShare::threads_for(out.stride)}, pass, out);
  if (batch.longest_span > 1)
    stream.launch(mamba_state_kernel, {dim3(batch.span_count, ranges), kThreads}, pass, batch.spans,
                  batch.checkpoints);
}

}  // namespace tessera::gpu
