// RMSNorm into Activations, with a block for each row, and the plain conversions. Bound by memory.
#include "kernels/gemm/gpu/epilogue.cuh"
#include "kernels/norm/gpu/norm.cuh"
#include "kernels/norm/gpu/rowwise.h"

namespace tessera::gpu {
namespace {

constexpr int kMaxThreads = RowShare::kMaxThreads;

Grid row_blocks(int rows, int cols) { return {dim3(rows), RowShare::threads_for(cols)}; }

__global__ void __launch_bounds__(kMaxThreads) normalise_kernel(Normed x, HalfRows out) {
  start_next_kernel();
  const size_t row = blockIdx.x;
  const float row_scale = normalise_row(x, row, true, out.row(row), out.stride, blockDim.x);
  if (threadIdx.x == 0) out.row_scales[row] = row_scale;
}

__global__ void __launch_bounds__(kMaxThreads) add_normed_kernel(Residual residual, Tensor out) {
  RowSum sum(residual, blockDim.x, out.cols);
  begin_kernel();
  sum.load(residual.stream.data + static_cast<size_t>(blockIdx.x) * out.cols);
  sum.add_branch(blockIdx.x, out.data + static_cast<size_t>(blockIdx.x) * out.cols);
}

__global__ void __launch_bounds__(kMaxThreads) add_bias_kernel(Tensor x, const float* bias) {
  begin_kernel();
  float* row = x.data + static_cast<size_t>(blockIdx.x) * x.cols;
  if (x.cols % 4 != 0) {
    for (int col = threadIdx.x; col < x.cols; col += blockDim.x) row[col] += bias[col];
    return;
  }
  for (int col = 4 * threadIdx.x; col < x.cols; col += 4 * blockDim.x) {
    const auto a = load<float4>(row + col), b = load<float4>(bias + col);
    store(row + col, float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w});
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    activate_kernel(Tensor gates, Slice ups, Activation activation, HalfRows out) {
  begin_kernel();
  const size_t row = blockIdx.x;
  store_row(out, blockIdx.x, gates.cols, [&](int col) {
    const float2 pair = limited(
        {gates.data[row * gates.cols + col], ups.data[row * ups.stride + col]}, activation.limit);
    return pair.x * gate_sigmoid(pair.x, activation.curve) * pair.y;
  });
}

__global__ void __launch_bounds__(kMaxThreads) squared_relu_kernel(Slice x, HalfRows out) {
  begin_kernel();
  store_row(out, blockIdx.x, x.cols, [&](int col) { return squared_relu(x.row(blockIdx.x)[col]); });
}

// The row scale is unchanged: a sigmoid only shrinks the row, so its bound still holds.
__global__ void gate_kernel(HalfRows x, Slice gates) {
  begin_kernel();
  const int col = 2 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (col >= x.stride) return;
  const auto gated = [&](int at) {
    const float gate = gates.row(blockIdx.x)[min(at, gates.cols - 1)];
    return from_half(x.row(blockIdx.x)[at]) / (1 + expf(-gate));
  };
  store(x.row(blockIdx.x) + col, pack_halves(gated(col), gated(col + 1)));
}

// An infinite logit must not pass for a large one.
__global__ void soft_cap_kernel(Tensor x, float cap) {
  begin_kernel();
  const int col = blockIdx.y * blockDim.x + threadIdx.x;
  if (col >= x.cols) return;
  float& value = x.data[static_cast<size_t>(blockIdx.x) * x.cols + col];
  value = fmaf(value, 0, cap * tanhf(value / cap));
}

__global__ void read_kernel(const uint4* memory, size_t count, uint32_t* sink) {
  await_inputs();
  uint32_t bits = 0;
#pragma unroll 4
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const uint4 words = memory[i];
    bits |= words.x | words.y | words.z | words.w;
  }
  if (bits != 0) *sink = bits;
}

__global__ void widen_kernel(HalfRows x, Tensor out) {
  begin_kernel();
  const size_t row = blockIdx.x;
  const int first = 4 * blockIdx.y * blockDim.x + threadIdx.x;
  float values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    values[i] =
        x.row_scales[row] * from_half(x.row(row)[min(first + i * kMaxThreads, out.cols - 1)]);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (first + i * kMaxThreads < out.cols)
      out.data[row * out.cols + first + i * kMaxThreads] = values[i];
}

__global__ void gather_kernel(Tensor x, const int32_t* rows, Tensor out) {
  begin_kernel();
  const float* from = x.data + static_cast<size_t>(rows[blockIdx.x]) * x.cols;
  for (int col = threadIdx.x; col < out.cols; col += blockDim.x)
    out.data[static_cast<size_t>(blockIdx.x) * out.cols + col] = from[col];
}

}  // namespace

void normalise(Stream& stream, const Normed& x, const HalfRows& out) {
  stream.launch(normalise_kernel, row_blocks(x.x.rows, out.stride), x, out);
}

void add_normed(Stream& stream, const Residual& sum, Tensor out) {
  stream.launch(add_normed_kernel, row_blocks(out.rows, out.cols), sum, out);
}

void add_bias(Stream& stream, Tensor x, const float* bias) {
  stream.launch(add_bias_kernel, row_blocks(x.rows, x.cols), x, bias);
}

void activate(Stream& stream, Tensor gate, Slice up, Activation activation, const HalfRows& out) {
  stream.launch(activate_kernel, row_blocks(gate.rows, out.stride), gate, up, activation, out);
}

void square_positives(Stream& stream, Tensor x, const HalfRows& out) {
  stream.launch(squared_relu_kernel, row_blocks(x.rows, out.stride), Slice(x), out);
}

void gate(Stream& stream, const HalfRows& x, Slice gates) {
  stream.launch(gate_kernel, {dim3(x.rows, ceil_div(x.stride, 2 * kMaxThreads)), kMaxThreads}, x,
                gates);
}

void soft_cap(Stream& stream, Tensor x, float cap) {
  stream.launch(soft_cap_kernel, {dim3(x.rows, ceil_div(x.cols, kMaxThreads)), kMaxThreads}, x,
                cap);
}

void widen(Stream& stream, const HalfRows& x, Tensor out) {
  stream.launch(widen_kernel, {dim3(out.rows, ceil_div(out.cols, 4 * kMaxThreads)), kMaxThreads}, x,
                out);
}

void gather_rows(Stream& stream, Tensor x, const int32_t* rows, Tensor out) {
  stream.launch(gather_kernel, {dim3(out.rows), kMaxThreads}, x, rows, out);
}

void read_zeros(Stream& stream, const void* memory, size_t bytes) {
  stream.launch(read_kernel, {dim3(16 * stream.multiprocessors), 512},
                static_cast<const uint4*>(memory), bytes / sizeof(uint4),
                static_cast<uint32_t*>(stream.scratch));
}

std::optional<int> current_code_version() {
  GPU_API(FuncAttributes) attributes{};
  const Status status =
      GPU_API(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(widen_kernel));
  static_cast<void>(GPU_API(GetLastError)());
  return status == GPU_API(Success) ? std::optional(attributes.ptxVersion) : std::nullopt;
}

}  // namespace tessera::gpu
