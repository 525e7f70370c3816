// The encoders' ops on whole rows, with a block for each. All are bound by memory.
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

// The first floats stay in registers, and the rest of a wide row is read again.
class LayerNormRow : RowShare {
 public:
  GPU_INLINE explicit LayerNormRow(const LayerNormOp& op)
      : RowShare(op.x.cols), op_(op), row_(own_row(op.x)) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = read(row_, i);
    const float share = __fdividef(1, op.x.cols);
    mean_ = share * sum<LayerNormOp>([](float4 v) { return v.x + v.y + v.z + v.w; });
    const float squares = sum<LayerNorm>([&](float4 v) { return add_squares(0, centred(v)); });
    gain_ = rsqrtf(fmaf(squares, share, op.norm.eps));
  }

  GPU_INLINE void write(const HalfRows& out) const {
    const float row_scale = RowNorm({}, op_.x.cols)
                                .apply([&](int i) { return result(held_[i], i); },
                                       [&](int i) { return result(read(row_, i), i); },
                                       out.row(blockIdx.x), out.stride);
    if (threadIdx.x == 0) out.row_scales[blockIdx.x] = row_scale;
  }

  GPU_INLINE void update() const {
    each([&](float4 v, int i) {
      if (op_.in_place) v = result(v, i);
      const float4 b = op_.next_bias != nullptr ? read(op_.next_bias, i) : float4{0, 0, 0, 0};
      store(row_ + column(i), float4{v.x + b.x, v.y + b.y, v.z + b.z, v.w + b.w});
    });
  }

 private:
  template <class Visit>
  GPU_INLINE void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      if (inside(i)) visit(held_[i], i);
#pragma unroll 1
    for (int i = kHeld; inside(i); ++i) visit(read(row_, i), i);
  }

  template <class Caller, class Term>
  GPU_INLINE float sum(Term term) const {
    float total = 0;
    each([&](float4 v, int /*i*/) { total += term(v); });
    return block_sums<Caller>(total, 0).x;
  }

  GPU_INLINE float4 centred(float4 v) const {
    return {v.x - mean_, v.y - mean_, v.z - mean_, v.w - mean_};
  }

  // Zeros past the row's end.
  GPU_INLINE float4 result(float4 v, int i) const {
    const float4 w = times(centred(v), read(op_.norm.weight, i)), b = read(op_.norm.bias, i);
    return {fmaf(w.x, gain_, b.x), fmaf(w.y, gain_, b.y), fmaf(w.z, gain_, b.z),
            fmaf(w.w, gain_, b.w)};
  }

  const LayerNormOp& op_;
  float* const row_;
  float4 held_[kHeld];
  float mean_, gain_;
};

__global__ void __launch_bounds__(RowShare::kMaxThreads)
    layer_norm_kernel(LayerNormOp op, HalfRows out) {
  begin_kernel();
  const LayerNormRow row(op);
  if (op.out.data != nullptr) row.write(out);
  if (op.in_place || op.next_bias != nullptr) row.update();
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
  stream.launch(layer_norm_kernel, {dim3(op.x.rows), RowShare::threads_for(op.x.cols)}, op,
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
