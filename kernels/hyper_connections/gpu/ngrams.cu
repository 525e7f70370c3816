// The n-gram layer: a gate for each stream, a dilated convolution, and its state.
//
// Method    N(u) is the value times the norm's weight and one factor for each token and stream.
//           Only that factor is stored, and the convolution forms its inputs as it reads them.
// Layout    The state is [history, kStreams * width] f32. Position p is its row p % history.
// Roofline  Bound by memory, with about six passes over the streams, once in the whole model.
#include "kernels/hyper_connections/gates.h"
#include "kernels/hyper_connections/gpu/gated_mix.cuh"
#include "kernels/hyper_connections/ngram_history.h"

namespace tessera::gpu {
namespace {

constexpr int kGateThreads = 512;
constexpr int kThreads = 256;

struct Problem {
  HyperConnections streams;
  NgramLayer layer;
  const RowPlace* rows;
  const SpanPlace* spans;
  const StateCheckpoint* checkpoints;
  float* factors;  // [token, kStreams]

  constexpr int width() const { return streams.branch.cols; }
};

// A block for each token and stream.
__global__ void __launch_bounds__(kGateThreads) ngram_gate_kernel(Problem p) {
  const NgramLayer& layer = p.layer;
  const size_t row = blockIdx.x / kStreams;
  const int start = blockIdx.x % kStreams * p.width();
  const float* branch = p.streams.branch.data + row * p.width();
  const float* key = layer.key.row(row) + start;
  const float* value = layer.value.row(row);
  float* x = p.streams.values.data + size_t{blockIdx.x} * p.width();
  begin_kernel();
  const float gate = p.streams.fresh ? 1 : p.streams.gates.data[blockIdx.x];
  const auto joined = [&](int col) {
    return fmaf(gate, branch[col], p.streams.fresh ? 0 : x[col]);
  };

  enum { kKey, kQuery, kValue, kDot, kSums };
  float sums[kSums] = {};
#pragma unroll 5
  for (int col = threadIdx.x; col < p.width(); col += kGateThreads) {
    const float k = key[col], q = joined(col), v = value[col];
    sums[kKey] += k * k;
    sums[kQuery] += q * q;
    sums[kValue] += v * v;
    sums[kDot] += k * layer.key_norm.weight[start + col] * q * layer.query_norm.weight[start + col];
  }
  block_totals(sums);
  const auto gain = [&](float squares, Norm norm) {
    return rsqrtf(squares / p.width() + norm.eps);
  };
  const float share = fast_sigmoid(signed_root(sums[kDot] * gain(sums[kKey], layer.key_norm) *
                                               gain(sums[kQuery], layer.query_norm) *
                                               rsqrtf(static_cast<float>(p.width()))));
#pragma unroll 5
  for (int col = threadIdx.x; col < p.width(); col += kGateThreads)
    x[col] = fmaf(share, value[col], joined(col));
  if (threadIdx.x != 0) return;
  p.factors[blockIdx.x] = share * gain(share * share * sums[kValue], layer.convolution_norm);
  p.streams.gates.data[blockIdx.x] = 0;
}

// One thread's channel of a span. The grid's y is the stream, and z a range of its columns.
class Channel {
 public:
  GPU_INLINE static bool exists(const Problem& p) { return col() < p.width(); }

  GPU_INLINE Channel(const Problem& p, const SpanPlace& span) : p_(p), span_(span) {}

  GPU_INLINE int index() const { return blockIdx.y * p_.width() + col(); }

  GPU_INLINE float input(int position) const {
    if (position < span_.position)
      return position < 0 ? 0 : earlier_ngram(p_.layer, span_, position)[index()];
    const int row = span_.row + position - span_.position;
    return p_.factors[row * kStreams + blockIdx.y] * p_.layer.value.row(row)[col()] *
           p_.layer.convolution_norm.weight[index()];
  }

  GPU_INLINE void keep(int begin, int end, int block) const {
    for (int at = begin; at < end; ++at) kept_ngram(p_.layer, block, at)[index()] = input(at);
  }

 private:
  GPU_INLINE static int col() { return blockIdx.z * kThreads + threadIdx.x; }

  const Problem& p_;
  const SpanPlace span_;
};

// The grid's x is the token.
__global__ void __launch_bounds__(kThreads) ngram_convolution_kernel(Problem p) {
  begin_kernel();
  if (!Channel::exists(p)) return;
  const RowPlace place = p.rows[blockIdx.x];
  const Channel channel(p, p.spans[place.span]);
  const int taps = p.layer.taps;
  float* x = p.streams.values.data + size_t{blockIdx.x} * p.streams.values.cols + channel.index();
  const float before = *x;
  float sum = 0;
#pragma unroll 4
  for (int tap = 0; tap < taps; ++tap)
    sum = fmaf(p.layer.kernel[channel.index() * taps + tap],
               channel.input(place.position - (taps - 1 - tap) * p.layer.dilation), sum);
  *x = fmaf(sum, fast_sigmoid(sum), before);
}

// The grid's x is the span. A checkpoint may need the old state, and the state the old log, so they
// are written in that order.
__global__ void __launch_bounds__(kThreads) ngram_state_kernel(Problem p) {
  begin_kernel();
  if (!Channel::exists(p)) return;
  const SpanPlace span = p.spans[blockIdx.x];
  const Channel channel(p, span);
  for (int i = span.first_checkpoint; i < span.end_checkpoint; ++i) {
    const StateCheckpoint checkpoint = p.checkpoints[i];
    channel.keep(checkpoint.position - p.layer.history(), checkpoint.position,
                 checkpoint.state_slot);
  }
  const int end = span.position + certain_tokens(span);
  channel.keep(max(span.position - span.accepted_drafts, end - p.layer.history()), end, span.state);
  for (int draft = 0; draft < span.drafts; ++draft)
    logged_ngram(p.layer, span, draft)[channel.index()] = channel.input(end + draft);
}

}  // namespace

void add_ngrams(Stream& stream, const HyperConnections& hc, const NgramLayer& layer,
                const BatchView& batch, float* factors) {
  stream.note("ngrams/portable");
  const Problem p{hc, layer, batch.rows, batch.spans, batch.checkpoints, factors};
  const int rows = hc.values.rows;
  const int ranges = ceil_div(p.width(), kThreads);
  stream.launch(ngram_gate_kernel, {dim3(rows * kStreams), kGateThreads}, p);
  stream.launch(ngram_convolution_kernel, {dim3(rows, kStreams, ranges), kThreads}, p);
  stream.launch(ngram_state_kernel, {dim3(batch.span_count, kStreams, ranges), kThreads}, p);
}

}  // namespace tessera::gpu
