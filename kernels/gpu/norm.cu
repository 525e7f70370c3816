// RMS norm into an Operand, and the plain conversions. One block for each row; bound by memory.
#include <algorithm>

#include "kernels/gpu/norm.cuh"
#include "kernels/gpu/rowwise.h"

namespace tessera::gpu {
namespace {

constexpr int kMaxThreads = 1024;

__global__ void __launch_bounds__(kMaxThreads)
    normalise_kernel(Tensor x, Norm weights, HalfRows out) {
  RowNorm norm(weights, x.cols);
  begin_kernel();
  const size_t row = blockIdx.x;
  const float unit = norm.apply(x.data + row * x.cols, out.row(row), out.stride);
  if (threadIdx.x == 0) out.units[row] = unit;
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
  for (int col = threadIdx.x; col < out.cols; col += blockDim.x)
    out.data[row * out.cols + col] = x.units[row] * from_half(x.row(row)[col]);
}

__global__ void gather_kernel(Tensor x, const int32_t* rows, Tensor out) {
  begin_kernel();
  const float* from = x.data + static_cast<size_t>(rows[blockIdx.x]) * x.cols;
  for (int col = threadIdx.x; col < out.cols; col += blockDim.x)
    out.data[static_cast<size_t>(blockIdx.x) * out.cols + col] = from[col];
}

}  // namespace

void normalise(Queue& queue, Tensor x, Norm norm, const HalfRows& out) {
  const int threads =
      std::min(round_up(ceil_div(out.stride, 4 * RowNorm::kHeld), kWarp), kMaxThreads);
  queue.launch(normalise_kernel, {dim3(x.rows), threads}, x, norm, out);
}

void widen(Queue& queue, const HalfRows& x, Tensor out) {
  queue.launch(widen_kernel, {dim3(out.rows), 256}, x, out);
}

void gather_rows(Queue& queue, Tensor x, const int32_t* rows, Tensor out) {
  queue.launch(gather_kernel, {dim3(out.rows), kMaxThreads}, x, rows, out);
}

void read_zeros(Queue& queue, const void* memory, size_t bytes) {
  queue.launch(read_kernel, {dim3(16 * queue.multiprocessors), 512},
               static_cast<const uint4*>(memory), bytes / sizeof(uint4),
               static_cast<uint32_t*>(queue.scratch));
}

bool has_code_for_current_device() {
  GPU_API(FuncAttributes) attributes{};
  const Status status =
      GPU_API(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(widen_kernel));
  static_cast<void>(GPU_API(GetLastError)());
  return status == GPU_API(Success);
}

}  // namespace tessera::gpu
