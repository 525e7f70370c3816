// The encoders' ops on whole rows. All are bound by memory.
#include "kernels/encoder/gpu/encoder.h"
#include "kernels/encoder/gpu/nonlinearity.cuh"
#include "kernels/norm/gpu/norm.cuh"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 256;

GPU_INLINE float* own_row(Tensor x) { return x.data + static_cast<size_t>(blockIdx.x) * x.cols; }

// Calls visit(col) for this thread's columns.
template <class Visit>
GPU_INLINE void each_column(Tensor x, Visit visit) {
  for (int col = threadIdx.x; col < x.cols; col += kThreads) visit(col);
}

// A warp has a row, so that nothing waits at a barrier. The first float4s of each lane stay in
// registers, and the rest of a wide row is read again.
class LayerNormRow {
 public:
  GPU_INLINE LayerNormRow(const LayerNormOp& op, int row)
      : op_(op), row_(op.x.data + static_cast<size_t>(row) * op.x.cols) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      held_[i] = column(i) < op.x.cols ? load<float4>(row_ + column(i)) : float4{0, 0, 0, 0};
    const float share = __fdividef(1, op.x.cols);
    mean_ = share * sum([](float4 v, int /*col*/) { return v.x + v.y + v.z + v.w; });
    gain_ = rsqrtf(
        fmaf(sum([&](float4 v, int /*col*/) { return squares(centred(v)); }), share, op.norm.eps));
  }

  // Returns the row scale of `out`, which may be null.
  GPU_INLINE float write(uint16_t* out, int stride) const {
    const float row_scale =
        row_scale_for(sqrtf(sum([&](float4 v, int col) { return squares(result(v, col)); })));
    const float inverse = __fdividef(1, row_scale);
    each([&](float4 v, int col) {
      const float4 y = result(v, col);
      if (out != nullptr)
        store(out + col, uint2{pack_halves(y.x * inverse, y.y * inverse),
                               pack_halves(y.z * inverse, y.w * inverse)});
      if (!op_.in_place && op_.next_bias == nullptr) return;
      if (op_.in_place) v = y;
      const float4 b =
          op_.next_bias != nullptr ? load<float4>(op_.next_bias + col) : float4{0, 0, 0, 0};
      store(row_ + col, float4{v.x + b.x, v.y + b.y, v.z + b.z, v.w + b.w});
    });
    if (const int col = op_.x.cols + column(0); col < stride) store(out + col, uint2{0, 0});
    return row_scale;
  }

 private:
  static constexpr int kHeld = 9;  // For 1,152 columns.

  GPU_INLINE static int column(int i) { return 4 * (i * kWarp + lane_id()); }
  GPU_INLINE static float squares(float4 v) {
    return fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, v.x * v.x)));
  }

  template <class Visit>
  GPU_INLINE void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      if (column(i) < op_.x.cols) visit(held_[i], column(i));
#pragma unroll 2
    for (int i = kHeld; column(i) < op_.x.cols; ++i)
      visit(load<float4>(row_ + column(i)), column(i));
  }

  template <class Term>
  GPU_INLINE float sum(Term term) const {
    float total = 0;
    each([&](float4 v, int col) { total += term(v, col); });
    return warp_reduce(total, Sum{});
  }

  GPU_INLINE float4 centred(float4 v) const {
    return {v.x - mean_, v.y - mean_, v.z - mean_, v.w - mean_};
  }

  GPU_INLINE float4 result(float4 v, int col) const {
    const float4 c = centred(v), w = load<float4>(op_.norm.weight + col),
                 b = load<float4>(op_.norm.bias + col);
    return {fmaf(c.x * gain_, w.x, b.x), fmaf(c.y * gain_, w.y, b.y), fmaf(c.z * gain_, w.z, b.z),
            fmaf(c.w * gain_, w.w, b.w)};
  }

  const LayerNormOp& op_;
  float* const row_;
  float4 held_[kHeld];
  float mean_, gain_;
};

constexpr int kNormWarps = 4;

__global__ void __launch_bounds__(kNormWarps* kWarp)
    layer_norm_kernel(LayerNormOp op, HalfRows out) {
  begin_kernel();
  const int row = blockIdx.x * kNormWarps + warp_id();
  if (row >= op.x.rows) return;
  const float row_scale = LayerNormRow(op, row).write(out.row(row), out.stride);
  if (out.values != nullptr && lane_id() == 0) out.row_scales[row] = row_scale;
}

__global__ void __launch_bounds__(RowShare::kMaxThreads)
    activate_biased_kernel(Tensor x, const float* bias, Nonlinearity nonlinearity, HalfRows out) {
  begin_kernel();
  with_nonlinearity(nonlinearity, [&](auto form) {
    store_row(out, blockIdx.x, x.cols, [&](int col) {
      return nonlinear<decltype(form)::value>(own_row(x)[col] + (bias != nullptr ? bias[col] : 0));
    });
  });
}

__global__ void add_positions_kernel(Tensor x, BatchView batch, const float* positions,
                                     const float* types, const Token* tokens, Token separator) {
  begin_kernel();
  const int row = blockIdx.x;
  const RowPlace place = batch.rows[row];
  float separators = 0;
  for (int i = batch.spans[place.span].row + threadIdx.x; i < row; i += kThreads)
    separators += tokens[i] == separator ? 1 : 0;
  if (block_reduce(separators, Sum{}) > 0) types += x.cols;
  positions += static_cast<size_t>(place.position) * x.cols;
  each_column(x, [&](int col) { own_row(x)[col] = own_row(x)[col] + positions[col] + types[col]; });
}

// A thread for each column of a span.
__global__ void mean_pool_kernel(Slice x, const SpanPlace* spans, Tensor out) {
  begin_kernel();
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col >= x.cols) return;
  const int first = spans[blockIdx.x].row, tokens = spans[blockIdx.x].tokens;
  float sum = 0;
#pragma unroll 16
  for (int token = 0; token < tokens; ++token) sum += x.row(first + token)[col];
  own_row(out)[col] = sum / tokens;
}

__global__ void bags_kernel(EmbeddingBagOp op) {
  begin_kernel();
  const int first = blockIdx.x * op.terms;
  each_column(op.out, [&](int col) {
    float sum = op.write == Write::kAdd ? own_row(op.out)[col] : 0;
    for (int term = first; term < first + op.terms; ++term)
      sum = fmaf(op.weights[term], op.table[static_cast<size_t>(op.rows[term]) * op.out.cols + col],
                 sum);
    own_row(op.out)[col] = sum;
  });
}

__global__ void affine_kernel(AffineOp op) {
  begin_kernel();
  each_column(op.x, [&](int col) { own_row(op.x)[col] = op(own_row(op.x)[col], col); });
}

__global__ void pixels_kernel(PixelsOp op) {
  begin_kernel();
  const uint8_t* pixels = op.pixels + static_cast<size_t>(blockIdx.x) * op.out.cols;
  each_column(op.out, [&](int col) {
    own_row(op.out)[col] = fmaf(pixels[col], op.scale[col], op.bias[col]);
  });
}

__global__ void add_kernel(AddOp op) {
  begin_kernel();
  each_column(op.sum, [&](int col) { own_row(op.sum)[col] += op.x.row(blockIdx.x)[col]; });
}

Grid rows_of(Tensor x) { return {dim3(x.rows), kThreads}; }

}  // namespace

void layer_norm(Stream& stream, const LayerNormOp& op) {
  stream.launch(
      layer_norm_kernel,
      {dim3(ceil_div(op.x.rows, kNormWarps)), kNormWarps * kWarp, 0, Grid::Prefer::kCache}, op,
      op.out.data != nullptr ? HalfRows::of(op.out) : HalfRows{});
}

void activate_biased(Stream& stream, const BiasGemmOp& op) {
  stream.launch(activate_biased_kernel, {dim3(op.out.rows), RowShare::threads_for(op.out.cols)},
                op.workspace, op.bias, op.nonlinearity, HalfRows::of(op.out));
}

void add_positions(Stream& stream, const AddPositionsOp& op, const BatchView& batch) {
  stream.launch(add_positions_kernel, rows_of(op.x), op.x, batch, op.positions, op.types, op.tokens,
                op.separator);
}

void mean_pool(Stream& stream, const MeanPoolOp& op, const BatchView& batch) {
  stream.launch(mean_pool_kernel, {dim3(op.out.rows, ceil_div(op.out.cols, kThreads)), kThreads},
                Slice(op.x), batch.spans, op.out);
}

void sum_bags(Stream& stream, const EmbeddingBagOp& op) {
  stream.launch(bags_kernel, rows_of(op.out), op);
}

void apply(Stream& stream, const AffineOp& op) { stream.launch(affine_kernel, rows_of(op.x), op); }

void apply(Stream& stream, const PixelsOp& op) {
  stream.launch(pixels_kernel, rows_of(op.out), op);
}

void apply(Stream& stream, const AddOp& op) { stream.launch(add_kernel, rows_of(op.sum), op); }

}  // namespace tessera::gpu
