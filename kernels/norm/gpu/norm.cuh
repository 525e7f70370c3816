// The first threads of a block normalise one row into f16: for the norm's own kernel, or ahead of
// other work. With as many threads, the bits are the same.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/device/gpu/activations.h"

namespace tessera::gpu {

GPU_INLINE float norm_gain(Norm norm, float squares, int cols) {
  return norm.weight != nullptr ? rsqrtf(fmaf(squares, __fdividef(1, cols), norm.eps)) : 1;
}

// Thread t of `threads` has the float4s t, t + threads and so on of a row.
class RowShare {
 public:
  // Each thread keeps this many in registers. The rest of a wider row is read twice.
  static constexpr int kHeld = 2;
  static constexpr int kMaxThreads = 768;

  static constexpr int threads_for(int cols) {
    const int threads = round_up(ceil_div(cols, 4 * kHeld), kWarp);
    return threads < kMaxThreads ? threads : kMaxThreads;
  }

 protected:
  GPU_INLINE explicit RowShare(int cols, int threads = blockDim.x)
      : cols_(cols), threads_(threads) {}

  GPU_INLINE int column(int i) const { return 4 * (i * threads_ + static_cast<int>(threadIdx.x)); }
  GPU_INLINE bool inside(int i) const { return column(i) < cols_; }
  GPU_INLINE float4 read(const float* row, int i) const {
    return inside(i) ? load<float4>(row + column(i)) : float4{0, 0, 0, 0};
  }
  GPU_INLINE float4 weight(Norm norm, int i) const {
    return norm.weight != nullptr ? read(norm.weight, i) : float4{1, 1, 1, 1};
  }
  GPU_INLINE float gain(Norm norm, float squares) const { return norm_gain(norm, squares, cols_); }

  GPU_INLINE static float add_squares(float sum, float4 v) {
    return fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, sum))));
  }
  GPU_INLINE static float4 times(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
  }

  // Each Caller has shared memory of its own, so no barrier is needed between two of them.
  template <class Caller>
  GPU_INLINE float2 block_sums(float a, float b) const {
    __shared__ float of_warp[2][kWarp];
    a = warp_reduce(a, Sum{});
    b = warp_reduce(b, Sum{});
    if (lane_id() < 2) of_warp[lane_id()][warp_id()] = lane_id() == 0 ? a : b;
    sync_first_threads(threads_);
    const bool used = lane_id() * kWarp < threads_;
    return {warp_reduce(used ? of_warp[0][lane_id()] : 0, Sum{}),
            warp_reduce(used ? of_warp[1][lane_id()] : 0, Sum{})};
  }

 private:
  int cols_, threads_;
};

// One row of a Residual. The constructor reads only weights, so it may come before await_inputs().
class RowSum : public RowShare {
 public:
  GPU_INLINE explicit RowSum(const Residual& sum, int threads, int cols)
      : RowShare(cols, threads), sum_(sum) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) weights_[i] = weight(sum.norm, i);
  }

  GPU_INLINE void load(const float* stream) {
    stream_ = stream;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = read(stream, i);
  }

  // Also writes the row to `out`, unless that is null.
  GPU_INLINE void add_branch(size_t row, float* out) {
    branch_ = sum_.branch.data + row * sum_.stream.cols;
    float total = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const float4 branch = read(branch_, i);
      total = add_squares(total, branch);
      weights_[i] = times(branch, weights_[i]);
    }
#pragma unroll 1
    for (int i = kHeld; inside(i); ++i) total = add_squares(total, read(branch_, i));
    gain_ = gain(sum_.norm, block_sums<RowSum>(total, 0).x);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = joined(held_[i], weights_[i]);
    if (out == nullptr) return;
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      if (inside(i)) store(out + column(i), held_[i]);
#pragma unroll 1
    for (int i = kHeld; inside(i); ++i) store(out + column(i), rest(i));
  }

  GPU_INLINE float4 held(int i) const { return held_[i]; }
  GPU_INLINE float4 rest(int i) const {
    const float4 own = read(stream_, i);
    return branch_ == nullptr ? own : joined(own, times(read(branch_, i), weight(sum_.norm, i)));
  }

 private:
  GPU_INLINE float4 joined(float4 stream, float4 weighted) const {
    const auto one = [&](float s, float w) { return sum_.scale * fmaf(w, gain_, s); };
    return {one(stream.x, weighted.x), one(stream.y, weighted.y), one(stream.z, weighted.z),
            one(stream.w, weighted.w)};
  }

  const Residual& sum_;
  const float* stream_ = nullptr;
  const float* branch_ = nullptr;
  float gain_ = 0;
  float4 weights_[kHeld], held_[kHeld];
};

// The power-of-two scale at which a row of this L2 norm is stored; see kL2NormBits.
GPU_INLINE float row_scale_for(float l2_norm) {
  // The floor keeps the square of a scale within f32, for a row of zeros too.
  return bits_as<float>(bits_as<uint32_t>(fmaxf(l2_norm, 0x1p-20F)) & 0x7f800000) *
         (2.0F / (1 << kL2NormBits));
}

// The constructor reads only weights. A second row needs a barrier and a new object.
class RowNorm : public RowShare {
 public:
  GPU_INLINE RowNorm(Norm norm, int cols, int threads = blockDim.x)
      : RowShare(cols, threads), norm_(norm) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = weight(norm, i);
  }

  // These fill `out` up to `stride`, and return its row scale.

  GPU_INLINE float apply(const float* row, uint16_t* out, int stride) {
    const auto value = [&](int i) { return read(row, i); };
    return apply(value, value, out, stride);
  }

  GPU_INLINE float apply(const RowSum& row, uint16_t* out, int stride) {
    return apply([&](int i) { return row.held(i); }, [&](int i) { return row.rest(i); }, out,
                 stride);
  }

  // held(i) gives the thread's first kHeld float4s and rest(i) the others, zeros past the row's
  // end.
  template <class Held, class Rest>
  GPU_INLINE float apply(Held held, Rest rest, uint16_t* out, int stride) {
    float plain = 0;
    float weighted = 0;
    const auto add = [&](float4 v, float4 w) {
      plain = add_squares(plain, v);
      weighted = add_squares(weighted, times(v, w));
      return times(v, w);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = add(held(i), held_[i]);
#pragma unroll 1
    for (int i = kHeld; inside(i); ++i) add(rest(i), weight(norm_, i));
    const float2 totals = block_sums<RowNorm>(plain, weighted);

    const float row_gain = gain(norm_, totals.x);
    // The scale is only a bound, so an approximate square root will do.
    const float row_scale = row_scale_for(row_gain * totals.y * rsqrtf(totals.y));
    const float scale = __fdividef(row_gain, row_scale);
    const auto write = [&](int i, float4 v) {
      if (column(i) < stride)
        store(out + column(i),
              uint2{pack_halves(v.x * scale, v.y * scale), pack_halves(v.z * scale, v.w * scale)});
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) write(i, held_[i]);
#pragma unroll 1
    for (int i = kHeld; column(i) < stride; ++i) write(i, times(rest(i), weight(norm_, i)));
    return row_scale;
  }

 private:
  Norm norm_;
  float4 held_[kHeld];
};

// Waits for the previous kernel, and normalises a row. Returns its row scale. If x.x is still to be
// computed from its residual, one of the blocks that share the row `keeps` it.
GPU_INLINE float normalise_row(const Normed& x, size_t row, bool keeps, uint16_t* out, int stride,
                               int threads) {
  RowNorm norm(x.norm, x.x.cols, threads);
  float* values = x.x.data + row * x.x.cols;
  const bool adds = x.from.branch.data != nullptr;
  RowSum sum(x.from, threads, x.x.cols);
  await_inputs();
  sum.load(adds ? x.from.stream.data + row * x.x.cols : values);
  if (adds) sum.add_branch(row, keeps ? values : nullptr);
  return norm.apply(sum, out, stride);
}

// The whole block stores value(col) for each of `cols` columns, a multiple of four, as a row.
template <class Value>
GPU_INLINE void store_row(const HalfRows& out, int row, int cols, Value value) {
  const auto four = [&](int i) GPU_INLINE_LAMBDA {
    const int col = 4 * (i * blockDim.x + threadIdx.x);
    return col < cols ? float4{value(col), value(col + 1), value(col + 2), value(col + 3)}
                      : float4{0, 0, 0, 0};
  };
  const float row_scale = RowNorm({}, cols).apply(four, four, out.row(row), out.stride);
  if (threadIdx.x == 0) out.row_scales[row] = row_scale;
}

}  // namespace tessera::gpu
