// RMS norm into an Operand, and the plain conversions. One block for each row; bound by memory.
#include <algorithm>

#include "kernels/gpu/intrinsics.cuh"
#include "kernels/gpu/rowwise.h"

namespace tessera::gpu {
namespace {

// Each thread keeps this many float4 in registers. The rest of a wider row is read twice.
constexpr int kHeld = 4;
constexpr int kMaxThreads = 1024;

GPU_INLINE float squares(float4 v) { return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; }
GPU_INLINE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

GPU_INLINE float2 block_sums(float a, float b) {
  __shared__ float of_warp[2][kWarp];
  a = warp_reduce(a, Sum{});
  b = warp_reduce(b, Sum{});
  if (lane_id() < 2) of_warp[lane_id()][warp_id()] = lane_id() == 0 ? a : b;
  __syncthreads();
  const bool used = lane_id() * kWarp < blockDim.x;
  return {warp_reduce(used ? of_warp[0][lane_id()] : 0, Sum{}),
          warp_reduce(used ? of_warp[1][lane_id()] : 0, Sum{})};
}

__global__ void __launch_bounds__(kMaxThreads) normalise_kernel(Tensor x, Norm norm, HalfRows out) {
  const float* row = x.data + static_cast<size_t>(blockIdx.x) * x.cols;
  const auto column = [](int i) { return 4 * static_cast<int>(i * blockDim.x + threadIdx.x); };
  const auto value = [&](int i) {
    return column(i) < x.cols ? load<float4>(row + column(i)) : float4{0, 0, 0, 0};
  };
  const auto weight = [&](int i) {
    return norm.weight != nullptr && column(i) < x.cols ? load<float4>(norm.weight + column(i))
                                                        : float4{1, 1, 1, 1};
  };

  start_next_kernel();
  float4 held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = weight(i);
  await_inputs();

  float plain = 0;
  float weighted = 0;
  const auto add = [&](float4 v, float4 w) {
    plain += squares(v);
    weighted += squares(times(v, w));
    return times(v, w);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = add(value(i), held[i]);
  for (int i = kHeld; column(i) < x.cols; ++i) add(value(i), weight(i));
  const float2 totals = block_sums(plain, weighted);

  const float gain = norm.weight != nullptr ? rsqrtf(totals.x / x.cols + norm.eps) : 1;
  // The floor keeps the square of a unit within f32, for a row of zeros too.
  const float length = fmaxf(gain * sqrtf(totals.y), 0x1p-20F);
  const float unit =
      bits_as<float>(bits_as<uint32_t>(length) & 0x7f800000) * (2.0F / (1 << kLengthBits));
  const float scale = gain / unit;
  const auto write = [&](int i, float4 v) {
    if (column(i) < out.stride)
      store(out.row(blockIdx.x) + column(i),
            uint2{pack_halves(v.x * scale, v.y * scale), pack_halves(v.z * scale, v.w * scale)});
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) write(i, held[i]);
  for (int i = kHeld; column(i) < out.stride; ++i) write(i, times(value(i), weight(i)));
  if (threadIdx.x == 0) out.units[blockIdx.x] = unit;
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
  const int threads = std::min(round_up(ceil_div(out.stride, 4 * kHeld), kWarp), kMaxThreads);
  queue.launch(normalise_kernel, {dim3(x.rows), threads}, x, norm, out);
}

void widen(Queue& queue, const HalfRows& x, Tensor out) {
  queue.launch(widen_kernel, {dim3(out.rows), 256}, x, out);
}

void gather_rows(Queue& queue, Tensor x, const int32_t* rows, Tensor out) {
  queue.launch(gather_kernel, {dim3(out.rows), kMaxThreads}, x, rows, out);
}

bool has_code_for_current_device() {
  GPU_API(FuncAttributes) attributes{};
  const Status status =
      GPU_API(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(widen_kernel));
  static_cast<void>(GPU_API(GetLastError)());
  return status == GPU_API(Success);
}

}  // namespace tessera::gpu
