// The gated delta net a token at a time, and the gated norm that ends a scan.
//
// Work      A block for each span and value head keeps S in registers, and loads it while the
//           projection still runs. Eight lanes share a value's row. Around the update, a thread
//           also has two columns of q, k, v or z.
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
constexpr int kWarps = kThreads / kWarp;

GPU_INLINE float dot(float4 a, float4 b, float sum = 0) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

GPU_INLINE float largest(float4 v) { return fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)); }

GPU_INLINE float gate_of(const DeltaNet& net, float z) {
  return times_sigmoid(net.gate == DeltaNet::Gate::kSilu ? z : 1, z);
}

// The RMSNorm gain of S^T q, for an L2-normalised q. A warp has four of its columns in each lane.
GPU_INLINE float gain_of(const DeltaNet& net, float4 answer) {
  return rsqrtf(warp_reduce(dot(answer, answer), Sum{}) / kSize + net.norm.eps * kSize);
}

// The convolution of two columns.
class Taps {
 public:
  GPU_INLINE void read(const float* weights, const float* tail, bool fresh) {
    weights_[0] = load<float4>(weights);
    weights_[1] = load<float4>(weights + kDeltaTaps);
#pragma unroll
    for (int i = 0; i < kDeltaTail; ++i)
      tail_[i] = fresh ? float2{0, 0} : load<float2>(tail + i * kSize);
  }

  GPU_INLINE void write(float* tail) const {
#pragma unroll
    for (int i = 0; i < kDeltaTail; ++i) store(tail + i * kSize, tail_[i]);
  }

  GPU_INLINE float2 next(float2 x) {
    const float2 a = tail_[0], b = tail_[1], c = tail_[2];
    const float first = dot(weights_[0], {a.x, b.x, c.x, x.x});
    const float second = dot(weights_[1], {a.y, b.y, c.y, x.y});
    tail_[0] = b, tail_[1] = c, tail_[2] = x;
    return {times_sigmoid(first, first), times_sigmoid(second, second)};
  }

 private:
  float4 weights_[2];
  float2 tail_[kDeltaTail];
};

struct Shared {
  alignas(16) float parts[kDeltaParts][kSize];
  alignas(16) float answer[kSize];
  Taps taps[kDeltaParts][kPartThreads];  // Each is one thread's.
  float top_gates[kWarps];
  float decay, strength;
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

  GPU_INLINE void update(const Shared& shared, float eps) {
    float updates[kRows];
    const float gain = recall(shared.parts[kDeltaKey], eps, updates);
    const float decay = shared.decay;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      updates[row] =
          gain * shared.strength * (shared.parts[kDeltaValue][value(row)] - decay * updates[row]);
    for_each([&](int row, int i) {
      const float4 k = load<float4>(shared.parts[kDeltaKey] + key(i));
      const auto one = [&](float s, float of_key) { return fmaf(of_key, updates[row], decay * s); };
      float4& s = at_[row][i];
      s = {one(s.x, k.x), one(s.y, k.y), one(s.z, k.z), one(s.w, k.w)};
    });
  }

  GPU_INLINE void answer(Shared& shared, float eps) const {
    float found[kRows];
    recall(shared.parts[kDeltaQuery], eps, found);
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      if (threadIdx.x % kRowLanes == 0) shared.answer[value(row)] = found[row];
  }

 private:
  static constexpr int kRowLanes = 8;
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

  // found = S^T x / |x|. Returns 1 / |x|.
  GPU_INLINE float recall(const float* x, float eps, float (&found)[kRows]) const {
    float squares = 0;
    for_each([&](int row, int i) {
      const float4 four = load<float4>(x + key(i));
      if (row == 0) squares = dot(four, four, squares);
      found[row] = dot(at_[row][i], four, i == 0 ? 0 : found[row]);
    });
    const float gain = rsqrtf(warp_reduce<kRowLanes>(squares, Sum{}) + eps);
#pragma unroll
    for (float& sum : found) sum = gain * warp_reduce<kRowLanes>(sum, Sum{});
    return gain;
  }

  float4 at_[kRows][kQuads];
};

// An upper bound on the gates in this warp's share of a row.
GPU_INLINE float top_gate(const Delta& p, int row) {
  constexpr int kAtOnce = 6;
  float top = 1;
  if (p.net.gate == DeltaNet::Gate::kSigmoid) return top;
  const Slice z = p.inputs.z;
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < z.cols; first += 4 * kAtOnce * kThreads) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      top =
          fmaxf(top, largest(load<float4>(z.row(row) + min(first + 4 * i * kThreads, z.cols - 4))));
  }
  return warp_reduce(top, Max{});
}

// Bounds the L2 norm of an output row whose gates are all 1.
GPU_INLINE float l2_norm_bound(const DeltaNet& net) {
  const float4 w = load<float4>(net.norm.weight + 4 * lane_id());
  const float top = fmaxf(largest(w), largest({-w.x, -w.y, -w.z, -w.w}));
  return warp_reduce(top, Max{}) * sqrtf(static_cast<float>(net.shape.value_width()));
}

__global__ void __launch_bounds__(kThreads, 2) delta_step_kernel(Delta p) {
  __shared__ Shared shared;
  start_next_kernel();
  const SpanPlace span = p.spans[blockIdx.y];
  const int head = blockIdx.x;
  const int part = threadIdx.x / kPartThreads;
  const int col = threadIdx.x % kPartThreads * 2;
  const bool convolves = part < kDeltaParts;
  const int column = col + (convolves ? conv_column(p.net, head, part) : head * kSize);

  // Only this block writes this state in a step, so it need not wait.
  const DeltaHead& before = delta_head(p.state, span.state, head);
  Memory memory;
  memory.read(before, span.position == 0);
  Taps& taps = shared.taps[min(part, kDeltaParts - 1)][col / 2];
  if (convolves)
    taps.read(p.net.conv + column * kDeltaTaps, before.tails[part][0] + col, span.position == 0);
  const float2 weights = load<float2>(p.net.norm.weight + col);
  const float bound = l2_norm_bound(p.net);
  const float decay_rate = p.net.decay_rate[head];
  const float decay_bias = p.net.decay_bias[head];
  const auto keep = [&](int block) {
    DeltaHead& after = delta_head(p.state, block, head);
    memory.write(after);
    if (convolves) taps.write(after.tails[part][0] + col);
  };
  await_inputs();

  int checkpoint = span.first_checkpoint;
  // With one copy of the body, a token rounds alike at every place in a span.
#pragma unroll 1
  for (int token = 0; token < span.tokens; ++token) {
    const int row = span.row + token;
    const auto x = load<float2>((convolves ? p.inputs.qkv.row(row) : p.inputs.z.row(row)) + column);
    const float alpha = p.inputs.alpha.row(row)[head];
    const float beta = p.inputs.beta.row(row)[head];
    shared.top_gates[warp_id()] = top_gate(p, row);
    if (convolves) {
      store(shared.parts[part] + col, taps.next(x));
    } else if (col == 0) {
      const DeltaRates rates = delta_rates(decay_rate, alpha + decay_bias, beta);
      shared.decay = rates.decay;
      shared.strength = rates.strength;
    }
    __syncthreads();

    const float top = shared.top_gates[lane_id() % kWarps];
    memory.update(shared, p.net.norm.eps);
    if (token + 1 == span.tokens) keep(span.state);
    if (checkpoint < span.end_checkpoint &&
        p.checkpoints[checkpoint].position == span.position + token + 1)
      keep(p.checkpoints[checkpoint++].state_slot);
    memory.answer(shared, p.net.norm.eps);
    __syncthreads();

    if (convolves) continue;
    const float row_scale = row_scale_for(bound * warp_reduce<kWarps>(top, Max{}));
    const float gain = gain_of(p.net, load<float4>(shared.answer + 4 * lane_id()));
    const auto one = [&](int i, float weight, float z) {
      return __fdividef(shared.answer[col + i] * gain * weight * gate_of(p.net, z), row_scale);
    };
    store(p.out.row(row) + column, pack_halves(one(0, weights.x, x.x), one(1, weights.y, x.y)));
    if (column == 0) p.out.row_scales[row] = row_scale;
  }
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
