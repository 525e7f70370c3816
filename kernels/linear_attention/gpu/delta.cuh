// What the gated delta net's kernels share: a span's chunks, and the convolution over them.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/linear_attention/gpu/delta.h"

namespace tessera::gpu::delta {

inline constexpr int kSize = kDeltaHeadSize;
inline constexpr int kChunk = kDeltaChunk;

GPU_INLINE float times_sigmoid(float factor, float x) {
  constexpr float kLog2E = 1.442695041F;
  return __fdividef(factor, 1 + fast_exp2(-kLog2E * x));
}

// Tokens count from the span's first. Its first and last chunks may reach beyond it.
struct Chunks : SpanPlace {
  GPU_INLINE int first_token(int chunk) const { return chunk * kChunk - (position & (kChunk - 1)); }
  GPU_INLINE int count() const { return (tokens - first_token(0) + kChunk - 1) / kChunk; }
  GPU_INLINE bool has(int token) const {
    return static_cast<unsigned>(token) < static_cast<unsigned>(tokens);
  }
};

template <int kCount>
struct alignas(4 * kCount) Columns {
  float at[kCount];
};

// Some columns of a head's part of qkv. Those of the tokens before a span lie in its state.
template <int kCols>
class ConvInputs {
 public:
  GPU_INLINE ConvInputs(const Delta& p, const SpanPlace& span, int head, int part, int col)
      : first_(p.inputs.qkv.row(span.row) + conv_column(p.net, head, part) + col),
        tail_(delta_head(p.state, span.state, head).tails[part][0] + col),
        stride_(p.inputs.qkv.stride),
        tokens_(span.tokens),
        fresh_(span.position == 0) {}

  GPU_INLINE bool inside(int begin, int end) const { return begin >= 0 && end <= tokens_; }
  GPU_INLINE const float* address(int token) const {
    return first_ + static_cast<ptrdiff_t>(token) * stride_;
  }

  // A token outside the span and its tail gives the nearest token's columns.
  GPU_INLINE Columns<kCols> operator[](int token) const {
    const float* from =
        token < 0 ? tail_ + max(token + kDeltaTail, 0) * kSize : address(min(token, tokens_ - 1));
    Columns<kCols> x{};
    if (token >= 0 || !fresh_) x = load<Columns<kCols>>(from);
    return x;
  }

 private:
  const float* first_;
  const float* tail_;
  int stride_, tokens_;
  bool fresh_;
};

// One thread's silu(conv(x)), for a few columns of a few consecutive tokens.
template <int kCols, int kTokens>
class Convolution {
 public:
  // The constructor reads only weights.
  GPU_INLINE Convolution(const Delta& p, const SpanPlace& span, int head, int part, int col)
      : inputs_(p, span, head, part, col) {
    const float* weights = p.net.conv + (conv_column(p.net, head, part) + col) * kDeltaTaps;
#pragma unroll
    for (int i = 0; i < kCols; ++i)
      weights_[i] = load<Columns<kDeltaTaps>>(weights + i * kDeltaTaps);
  }

  GPU_INLINE const ConvInputs<kCols>& inputs() const { return inputs_; }

  GPU_INLINE void fetch(int first_token) {
    const int begin = first_token - kDeltaTail;
    if (inputs_.inside(begin, begin + kWindow)) {
#pragma unroll
      for (int i = 0; i < kWindow; ++i)
        window_[i] = load<Columns<kCols>>(inputs_.address(begin + i));
    } else {
#pragma unroll
      for (int i = 0; i < kWindow; ++i) window_[i] = inputs_[begin + i];
    }
  }

  // The output for the token that comes `token` after the first one fetched.
  GPU_INLINE float result(int token, int col) const {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kDeltaTaps; ++tap)
      sum = fmaf(weights_[col].at[tap], window_[token + tap].at[col], sum);
    return times_sigmoid(sum, sum);
  }

 private:
  static constexpr int kWindow = kDeltaTail + kTokens;

  ConvInputs<kCols> inputs_;
  Columns<kDeltaTaps> weights_[kCols];
  Columns<kCols> window_[kWindow];
};

}  // namespace tessera::gpu::delta
