// The gated delta net a token at a time, and the gated norm that ends a scan.
//
// Work      A block for each span and value head keeps S in registers. It loads S, and replays the
//           accepted drafts, while the projection still runs. It then takes up to eight tokens at a
//           time through three stages, so that they share each wait for memory and each barrier:
//           the convolution, where a thread has two columns of q, k, v or z; the recurrence, where
//           eight lanes share a value's row of S; and the gated norm, where a warp has a token.
// Layout    S is [value][key].
// Numerics  f32 throughout. A row's scale comes from a bound that every block can find alone: no
//           normed head has an L2 norm above sqrt(size), and no gate is above max(z, 1).
// Roofline  A token reads and writes each head's 69 KB: 6.7 MB for 48 heads, or 2.2 us at 3 TB/s.
#include <algorithm>

#include "kernels/linear_attention/gpu/delta.cuh"
#include "kernels/norm/gpu/norm.cuh"

namespace tessera::gpu {
namespace delta {
namespace {

constexpr int kPartThreads = kSize / 2;
constexpr int kThreads = (kDeltaParts + 1) * kPartThreads;
constexpr int kFinishThreads = RowShare::kMaxThreads;
constexpr int kTileTokens = kThreads / kWarp;
constexpr int kRowLanes = 8;
constexpr int kGatePart = kDeltaParts;

GPU_INLINE float dot(float4 a, float4 b, float sum = 0) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

GPU_INLINE float largest(float4 v) { return fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)); }

GPU_INLINE float gate_of(const DeltaNet& net, float z) {
  return times_sigmoid(net.gate == DeltaNet::Gate::kSilu ? z : 1, z);
}

GPU_INLINE float squares_of(float4 x) { return warp_reduce(dot(x, x), Sum{}); }

// The RMSNorm gain of S^T q, given |q|^2. A warp has four of its columns in each lane.
GPU_INLINE float gain_of(const DeltaNet& net, float4 answer, float query_squares = 1) {
  return rsqrtf(fmaf(net.norm.eps * kSize, query_squares, squares_of(answer) / kSize));
}

// One token on its way through the stages. Its v is replaced by S^T q.
struct alignas(16) Staged {
  float parts[kDeltaParts + 1][kSize];
  float updates[kSize];
  float top_gates[kThreads / kRowLanes];
  float2 rates;  // A DeltaRates.
};

// The convolution of two columns.
struct Taps {
  GPU_INLINE void write_tail(float* to) const {
#pragma unroll
    for (int i = 0; i < kDeltaTail; ++i) store(to + i * kSize, tail[i]);
  }

  GPU_INLINE float2 next(float2 x) {
    const float2 a = tail[0], b = tail[1], c = tail[2];
    const float first = dot(weights[0], {a.x, b.x, c.x, x.x});
    const float second = dot(weights[1], {a.y, b.y, c.y, x.y});
    tail[0] = b, tail[1] = c, tail[2] = x;
    return {times_sigmoid(first, first), times_sigmoid(second, second)};
  }

  float4 weights[2];
  float2 tail[kDeltaTail];
};

// Besides the tokens, it holds what would otherwise take registers from the recurrence.
struct Shared {
  Staged tokens[kTileTokens];
  SpanPlace span;
  const float* inputs[kDeltaParts + 1];  // The head's columns of the span's first row.
  float4 conv[2][kDeltaParts * kPartThreads];
  float tails[kDeltaParts][kDeltaTail][kSize];
  float4 norm[kWarp];
  float norm_bound, decay_rate, decay_bias;
};

// This thread's share of S.
class Memory {
 public:
  GPU_INLINE void read(const DeltaHead& head, bool fresh) {
    for_each([&](int row, int i) {
      at_[row][i] = fresh ? float4{0, 0, 0, 0} : load<float4>(head.memory + offset(row, i));
    });
  }

  GPU_INLINE void write(DeltaHead& head) const {
    for_each([&](int row, int i) { store(head.memory + offset(row, i), at_[row][i]); });
  }

  GPU_INLINE void update(Staged& token, float eps) {
    const float* key_of = token.parts[kDeltaKey];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i)
      squares = dot(load<float4>(key_of + key(i)), load<float4>(key_of + key(i)), squares);
    float updates[kRows];
    recall(key_of, updates);
    const float gain = rsqrtf(warp_reduce<kRowLanes>(squares, Sum{}) + eps);
    const auto rates = load<DeltaRates>(&token.rates);
    const float decay = rates.decay;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      updates[row] = gain * rates.strength *
                     fmaf(-decay * gain, updates[row], token.parts[kDeltaValue][value(row)]);
    apply(key_of, decay, updates);
    write_values(token.updates, updates);
  }

  GPU_INLINE void replay(const Staged& draft) {
    float updates[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) updates[row] = draft.updates[value(row)];
    apply(draft.parts[kDeltaKey], load<DeltaRates>(&draft.rates).decay, updates);
  }

  // Only the lanes of this row read these values, and their sum shows that they have.
  GPU_INLINE void answer(Staged& token) const {
    float found[kRows];
    recall(token.parts[kDeltaQuery], found);
    write_values(token.parts[kDeltaValue], found);
  }

 private:
  static constexpr int kRows = kSize * kRowLanes / kThreads;
  static constexpr int kQuads = kSize / 4 / kRowLanes;

  GPU_INLINE static int value(int row) { return (row * kThreads + threadIdx.x) / kRowLanes; }
  GPU_INLINE static int key(int i) { return 4 * (i * kRowLanes + threadIdx.x % kRowLanes); }
  GPU_INLINE static int offset(int row, int i) {
    return value(0) * kSize + key(0) + row * (kThreads / kRowLanes * kSize) + i * 4 * kRowLanes;
  }

  template <class Visit>
  GPU_INLINE static void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kQuads * kRows; ++i) visit(i % kRows, i / kRows);
  }

  GPU_INLINE static void write_values(float* to, const float (&own)[kRows]) {
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      if (threadIdx.x % kRowLanes == 0) to[value(row)] = own[row];
  }

  // The explicit fmaf leaves the compiler no choice, so a replay rounds alike.
  GPU_INLINE void apply(const float* key_of, float decay, const float (&updates)[kRows]) {
    for_each([&](int row, int i) {
      const float4 k = load<float4>(key_of + key(i));
      const auto one = [&](float s, float of_key) { return fmaf(of_key, updates[row], decay * s); };
      float4& s = at_[row][i];
      s = {one(s.x, k.x), one(s.y, k.y), one(s.z, k.z), one(s.w, k.w)};
    });
  }

  // found = S^T x
  GPU_INLINE void recall(const float* x, float (&found)[kRows]) const {
    for_each([&](int row, int i) {
      found[row] = dot(at_[row][i], load<float4>(x + key(i)), i == 0 ? 0 : found[row]);
    });
#pragma unroll
    for (float& sum : found) sum = warp_reduce<kRowLanes>(sum, Sum{});
  }

  float4 at_[kRows][kQuads];
};

// Finds an upper bound on the gates in this thread's share of a row, in steps between which other
// work can hide the loads.
class TopGate {
 public:
  GPU_INLINE TopGate(const Delta& p, int row)
      : z_(p.inputs.z.row(row) + 4 * threadIdx.x),
        left_(p.net.gate == DeltaNet::Gate::kSilu ? p.inputs.z.cols - 4 * threadIdx.x : 0) {
    fetch();
  }

  GPU_INLINE void step() {
    take();
    fetch();
  }

  GPU_INLINE float finish() {
#pragma unroll 1
    while (left_ > 0) step();
    take();
    return top_;
  }

 private:
  static constexpr int kAtOnce = 3;  // Twice this covers 48 heads.
  static constexpr int kStride = 4 * kThreads;

  GPU_INLINE void fetch() {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (i * kStride < left_) ahead_[i] = load<float4>(z_ + i * kStride);
    z_ += kAtOnce * kStride;
    left_ -= kAtOnce * kStride;
  }

  GPU_INLINE void take() {
#pragma unroll
    for (const float4 z : ahead_) top_ = fmaxf(top_, largest(z));
  }

  const float* z_;
  int left_;
  float top_ = 1;
  float4 ahead_[kAtOnce] = {};
};

// Bounds the L2 norm of an output row whose gates are all 1.
GPU_INLINE float l2_norm_bound(const DeltaNet& net) {
  const float4 w = load<float4>(net.norm.weight + 4 * lane_id());
  const float top = fmaxf(largest(w), largest({-w.x, -w.y, -w.z, -w.w}));
  return warp_reduce(top, Max{}) * sqrtf(static_cast<float>(net.shape.value_width()));
}

// A block's work on its span and head. Tokens count from the span's first.
class HeadStep {
 public:
  // Only this block writes this state and this log in a step, so it need not wait to read them.
  GPU_INLINE HeadStep(const Delta& p, Shared& shared) : p_(p), span_(shared.span), shared_(shared) {
    const SpanPlace span = span_;
    const bool fresh = span.position == 0;
    if (span.accepted_drafts > 0) prefetch_log();
    memory_.read(state(span.state), fresh);
    if (convolves()) {
      const int column = conv_column(p.net, head(), part());
      if (col() == 0) shared.inputs[part()] = p.inputs.qkv.row(span.row) + column;
      const float* weights = p.net.conv + (column + col()) * kDeltaTaps;
      Taps taps{{load<float4>(weights), load<float4>(weights + kDeltaTaps)}};
#pragma unroll
      for (int i = 0; i < kDeltaTail; ++i)
        taps.tail[i] = fresh ? float2{0, 0} : load<float2>(earlier_input(i));
      shared.conv[0][threadIdx.x] = taps.weights[0];
      shared.conv[1][threadIdx.x] = taps.weights[1];
      taps.write_tail(shared_tail());
    } else {
      const float4 norm = load<float4>(p.net.norm.weight + 4 * lane_id());
      const float decay_rate = p.net.decay_rate[head()], decay_bias = p.net.decay_bias[head()];
      const float bound = l2_norm_bound(p.net);
      if (col() / 2 < kWarp) shared.norm[lane_id()] = norm;
      if (col() != 0) return;
      shared.inputs[kGatePart] = p.inputs.z.row(span.row) + head() * kSize;
      shared.norm_bound = bound;
      shared.decay_rate = decay_rate;
      shared.decay_bias = decay_bias;
    }
  }

  GPU_INLINE void replay_accepted() {
#pragma unroll 1
    for (int first = 0; first < span_.accepted_drafts; first += kTileTokens) {
      const int count = min(span_.accepted_drafts - first, kTileTokens);
      if (warp_id() < count) stage_effect(logged(first + warp_id()), shared_.tokens[warp_id()]);
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < count; ++i) memory_.replay(shared_.tokens[i]);
      __syncthreads();
    }
  }

  // With one copy of each stage, a token rounds alike at every place in a span.
  GPU_INLINE void run() {
    int checkpoint = span_.first_checkpoint;
#pragma unroll 1
    for (int first = 0;;) {
      const int stop = checkpoint < span_.end_checkpoint
                           ? p_.checkpoints[checkpoint].position - span_.position
                           : span_.tokens;
      const int count = min(stop - first, kTileTokens);
      prepare(first, count);
      __syncthreads();
      recur(first, count);
      __syncthreads();
      if (warp_id() < count) {
        const Staged& token = shared_.tokens[warp_id()];
        finish(token, span_.row + first + warp_id());
        if (const int draft = first + warp_id() - certain_tokens(span_); draft >= 0)
          log_effect(token, logged(draft));
      }
      first += count;
      if (first == stop && checkpoint < span_.end_checkpoint)
        keep_checkpoint(p_.checkpoints[checkpoint++].state_slot);
      if (first == span_.tokens) return;
      __syncthreads();
    }
  }

 private:
  GPU_INLINE static int head() { return blockIdx.x; }
  GPU_INLINE static int part() { return threadIdx.x / kPartThreads; }
  GPU_INLINE static int col() { return threadIdx.x % kPartThreads * 2; }
  GPU_INLINE static bool convolves() { return part() != kGatePart; }

  GPU_INLINE DeltaHead& state(int slot) const { return delta_head(p_.state, slot, head()); }
  GPU_INLINE float* tail_in(int slot) const { return state(slot).tails[part()][0] + col(); }
  GPU_INLINE float* shared_tail() const { return shared_.tails[part()][0] + col(); }
  GPU_INLINE float* staged(int i) const { return shared_.tokens[i].parts[part()] + col(); }
  GPU_INLINE DeltaDraft& logged(int draft) const {
    return logged_draft(p_.state, p_.net.shape, span_, draft, head());
  }

  // Entry i of the tail, once the accepted drafts have joined it.
  GPU_INLINE const float* earlier_input(int i) const {
    const int index = i + span_.accepted_drafts;
    return index < kDeltaTail ? tail_in(span_.state) + index * kSize
                              : logged(index - kDeltaTail).row.inputs[part()] + col();
  }

  GPU_INLINE void prefetch_log() const {
    const int offset = min(lane_id() * 128, int{sizeof(DeltaDraft)} - 1);
    if (warp_id() < span_.accepted_drafts)
      prefetch(reinterpret_cast<const char*>(&logged(warp_id())) + offset);
  }

  GPU_INLINE Taps own_taps() const {
    Taps taps{{shared_.conv[0][threadIdx.x], shared_.conv[1][threadIdx.x]}};
#pragma unroll
    for (int i = 0; i < kDeltaTail; ++i) taps.tail[i] = load<float2>(shared_tail() + i * kSize);
    return taps;
  }

  // Starts to stage this thread's columns of `count` rows.
  GPU_INLINE void fetch(const float* from, int stride, int count) const {
#pragma unroll 1
    for (int i = 0; i < count; ++i, from += stride) {
      copy_word_async(staged(i), from, true);
      copy_word_async(staged(i) + 1, from + 1, true);
    }
    commit_copies();
  }

  // In place. It also keeps the tail before the drafts, and logs their inputs.
  GPU_INLINE void convolve(int first, int count) const {
    const int first_draft = certain_tokens(span_) - first;
    Taps taps = own_taps();
    await_copies<0>();
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const float2 x = load<float2>(staged(i));
      store(staged(i), taps.next(x));
      if (i + 1 == first_draft) taps.write_tail(tail_in(span_.state));
      if (i >= first_draft) store(logged(i - first_draft).row.inputs[part()] + col(), x);
    }
    taps.write_tail(shared_tail());
  }

  GPU_INLINE void prepare(int first, int count) const {
    const DeltaInputs& in = p_.inputs;
    const int stride = convolves() ? in.qkv.stride : in.z.stride;
    fetch(shared_.inputs[part()] + static_cast<size_t>(first) * stride + col(), stride, count);
    if (convolves()) return convolve(first, count);
    if (const int i = col() / 2; i < count) {
      const int row = span_.row + first + i;
      const float alpha = in.alpha.row(row)[head()], beta = in.beta.row(row)[head()];
      store(&shared_.tokens[i].rates,
            delta_rates(shared_.decay_rate, alpha + shared_.decay_bias, beta));
    }
    await_copies<0>();
  }

  GPU_INLINE void recur(int first, int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      Staged& token = shared_.tokens[i];
      TopGate top_gate(p_, span_.row + first + i);
      memory_.update(token, p_.net.norm.eps);
      top_gate.step();
      if (first + i + 1 == certain_tokens(span_)) memory_.write(state(span_.state));
      memory_.answer(token);
      const float top = warp_reduce<kRowLanes>(top_gate.finish(), Max{});
      if (threadIdx.x % kRowLanes == 0) token.top_gates[threadIdx.x / kRowLanes] = top;
    }
  }

  GPU_INLINE void finish(const Staged& token, int row) const {
    static_assert(kThreads / kRowLanes == kWarp);
    const auto own = [&](int of) { return load<float4>(token.parts[of] + 4 * lane_id()); };
    const float4 a = own(kDeltaValue), z = own(kGatePart), w = shared_.norm[lane_id()];
    const float top = warp_reduce(token.top_gates[lane_id()], Max{});
    const float gain = gain_of(p_.net, a, squares_of(own(kDeltaQuery)) + p_.net.norm.eps);
    const float row_scale = row_scale_for(shared_.norm_bound * top);
    const auto one = [&](float answer, float weight, float gate) {
      return __fdividef(answer * gain * weight * gate_of(p_.net, gate), row_scale);
    };
    store(p_.out.row(row) + head() * kSize + 4 * lane_id(),
          uint2{pack_halves(one(a.x, w.x, z.x), one(a.y, w.y, z.y)),
                pack_halves(one(a.z, w.z, z.z), one(a.w, w.w, z.w))});
    if (head() == 0 && lane_id() == 0) p_.out.row_scales[row] = row_scale;
  }

  // A warp copies a head's worth of floats.
  GPU_INLINE static void copy_head(float* to, const float* from) {
    store(to + 4 * lane_id(), load<float4>(from + 4 * lane_id()));
  }

  GPU_INLINE static void log_effect(const Staged& token, DeltaDraft& draft) {
    copy_head(draft.key, token.parts[kDeltaKey]);
    copy_head(draft.updates, token.updates);
    if (lane_id() == 0) store(&draft.row.rates, token.rates);
  }

  GPU_INLINE static void stage_effect(const DeltaDraft& draft, Staged& token) {
    const auto rates = load<float2>(&draft.row.rates);
    copy_head(token.parts[kDeltaKey], draft.key);
    copy_head(token.updates, draft.updates);
    if (lane_id() == 0) token.rates = rates;
  }

  GPU_INLINE void keep_checkpoint(int slot) const {
    memory_.write(state(slot));
    if (convolves()) own_taps().write_tail(tail_in(slot));
  }

  const Delta& p_;
  const SpanPlace& span_;
  Shared& shared_;
  Memory memory_;
};

__global__ void __launch_bounds__(kThreads, 2) delta_step_kernel(Delta p) {
  __shared__ Shared shared;
  start_next_kernel();
  if (threadIdx.x == 0) shared.span = p.spans[blockIdx.y];
  __syncthreads();
  if (shared.span.tokens == 0) return;  // The first span's blocks wait for the kernel before.
  HeadStep step(p, shared);
  step.replay_accepted();
  __syncthreads();
  await_inputs();
  step.run();
}

// A block for each row, in place. A warp has whole heads.
__global__ void __launch_bounds__(kFinishThreads) delta_finish_kernel(Delta p) {
  const int row = blockIdx.x;
  const float4 w = load<float4>(p.net.norm.weight + 4 * lane_id());
  begin_kernel();

  struct Four {
    uint2 answer;
    float4 z;
  };
  const auto fetch = [&](int i) -> Four {
    const int col = 4 * (i * blockDim.x + threadIdx.x);
    if (col >= p.out.stride) return {};
    return {load<uint2>(p.out.row(row) + col), load<float4>(p.inputs.z.row(row) + col)};
  };
  const auto gated = [&](const Four& four) -> float4 {
    const float2 low = unpack_halves(four.answer.x);
    const float2 high = unpack_halves(four.answer.y);
    const float4 a{low.x * kDeltaScale, low.y * kDeltaScale, high.x * kDeltaScale,
                   high.y * kDeltaScale};
    const float gain = gain_of(p.net, a);
    const auto one = [&](float weighted, float z) { return weighted * gain * gate_of(p.net, z); };
    return {one(a.x * w.x, four.z.x), one(a.y * w.y, four.z.y), one(a.z * w.z, four.z.z),
            one(a.w * w.w, four.z.w)};
  };
  Four held[RowShare::kHeld];
#pragma unroll
  for (int i = 0; i < RowShare::kHeld; ++i) held[i] = fetch(i);
  const float row_scale =
      RowNorm({}, p.out.stride)
          .apply([&](int i) { return gated(held[i]); }, [&](int i) { return gated(fetch(i)); },
                 p.out.row(row), p.out.stride);
  if (threadIdx.x == 0) p.out.row_scales[row] = row_scale;
}

}  // namespace
}  // namespace delta

void step_delta(Stream& stream, const Delta& delta, int spans) {
  stream.note("delta/recurrent");
  stream.launch(delta::delta_step_kernel,
                {dim3(delta.net.shape.value_heads, spans), delta::kThreads}, delta);
}

void finish_delta(Stream& stream, const Delta& delta) {
  const int threads = std::min(ceil_div(delta.net.shape.value_heads, RowShare::kHeld) * kWarp,
                               delta::kFinishThreads);
  stream.launch(delta::delta_finish_kernel, {dim3(delta.out.rows), threads}, delta);
}

}  // namespace tessera::gpu
