// One token in a block's shared memory, as raw_sums() takes it.
//
// Every warp of the block runs this code on the way to its first MMA, so it is kept short. A thread
// takes a *chunk* of 8 columns, and a warp a *window* of 256. Each window has a scale of its own
// and the norm's gain is applied to the sums, so no warp waits for the row's L2 norm.
#pragma once

#include "kernels/arch/cuda/mma.cuh"
#include "kernels/norm/gpu/norm.cuh"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {

inline constexpr int kChunkCols = kChunkBytes / 2;
inline constexpr int kWindowCols = kWarp * kChunkCols;

// `factor` converts a sum of staged values to `row_scale`, the scale of the whole row.
struct TokenScale {
  float factor, row_scale;
};

class StagedToken {
  struct Window {
    uint8_t values[2 * kWindowCols];
    float row_scale, squares, weighted_squares, padding;
  };

 public:
  static constexpr int bytes(int cols) {
    return round_up<int>(ceil_div(cols, kWindowCols) * sizeof(Window), kSharedLineBytes);
  }

  GPU_INLINE explicit StagedToken(uint8_t* memory) : windows_(reinterpret_cast<Window*>(memory)) {}

  // Called by `threads` threads, of which this is number `thread`. Like normalise(), it waits for
  // the previous kernel and needs a barrier after it.

  GPU_INLINE void copy(const uint16_t* row, int cols, int thread, int threads) const {
    await_inputs();
#pragma unroll 1
    for (int chunk = thread; chunk * kChunkCols < cols; chunk += kHeld * threads) {
      uint4 held[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        if ((chunk + i * threads) * kChunkCols < cols)
          held[i] = load<uint4>(row + (chunk + i * threads) * kChunkCols);
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        if ((chunk + i * threads) * kChunkCols < cols) put(chunk + i * threads, held[i], 1);
    }
  }

  // Stages the RMSNorm of a row. If x.x is still to be computed from its residual, only one of the
  // blocks that share the row `keeps` it, by writing it back.
  GPU_INLINE void normalise(const Normed& x, size_t row, bool keeps) const {
    const int cols = x.x.cols;
    float* values = x.x.data + row * cols;
    const bool adds = x.from.branch.data != nullptr;
    const float* stream = adds ? x.from.stream.data + row * cols : values;
    const float* branch = x.from.branch.data + row * cols;
    int col = threadIdx.x * kChunkCols;
    Chunk weight = weights(x.norm, col, cols), branch_weight, added;
    if (adds) branch_weight = weights(x.from.norm, col, cols);
    await_inputs();
    Chunk own = read(stream, col, cols);
    float gain = 0;
    if (adds) {
      added = read(branch, col, cols);
      gain = branch_gain(x.from, branch, added);
    }

#pragma unroll 1
    while (col / kWindowCols * kWindowCols < cols) {
      if (adds) {
#pragma unroll
        for (int i = 0; i < kChunkCols; ++i)
          own.at[i] = x.from.scale * fmaf(added.at[i] * branch_weight.at[i], gain, own.at[i]);
        if (keeps && col < cols) store(values + col, own);
      }
      put_weighted(col / kChunkCols, own, weight);
      col += blockDim.x * kChunkCols;
      if (col / kWindowCols * kWindowCols >= cols) break;
      weight = weights(x.norm, col, cols);
      own = read(stream, col, cols);
      if (adds) branch_weight = weights(x.from.norm, col, cols), added = read(branch, col, cols);
    }
  }

  // A whole warp calls this, after normalise() and its barrier.
  GPU_INLINE TokenScale scale(const Normed& x) const {
    float squares = 0, weighted_squares = 0;
#pragma unroll 1
    for (int window = lane_id(); window * kWindowCols < x.x.cols; window += kWarp) {
      squares += windows_[window].squares;
      weighted_squares += windows_[window].weighted_squares;
    }
    const float gain = norm_gain(x.norm, warp_reduce(squares, Sum{}), x.x.cols);
    const float row_scale = row_scale_for(gain * sqrtf(warp_reduce(weighted_squares, Sum{})));
    return {__fdividef(gain, row_scale), row_scale};
  }

  // The B operand for kTiles tiles from `tile` on, with one group in each column, and their scale.
  template <int kTiles>
  GPU_INLINE uint4 groups(unsigned tile) const {
    const unsigned first = kTiles == kWindowTiles ? 0 : tile % kWindowTiles * 2;
    return load_matrices(
        rows(tile / kWindowTiles).at(first + lane_id() % (2 * kTiles), lane_id() / 8));
  }
  GPU_INLINE float row_scale(unsigned tile) const {
    return windows_[tile / kWindowTiles].row_scale;
  }

 private:
  static constexpr int kWindowTiles = kWindowCols / kTileCols;
  static constexpr int kHeld = 3;  // Loads in flight.

  struct alignas(16) Chunk {
    float at[kChunkCols];

    GPU_INLINE float squares() const {
      float sum = at[0] * at[0];
#pragma unroll
      for (int i = 1; i < kChunkCols; ++i) sum = fmaf(at[i], at[i], sum);
      return sum;
    }
  };

  GPU_INLINE static Chunk read(const float* row, int col, int cols) {
    return col < cols ? load<Chunk>(row + col) : Chunk{};
  }
  GPU_INLINE static Chunk weights(Norm norm, int col, int cols) {
    return norm.weight != nullptr && col < cols ? load<Chunk>(norm.weight + col)
                                                : Chunk{{1, 1, 1, 1, 1, 1, 1, 1}};
  }

  GPU_INLINE static float branch_gain(const Residual& sum, const float* branch,
                                      const Chunk& first) {
    __shared__ float of_warp[kWarp];
    const int cols = sum.branch.cols, stride = blockDim.x * kChunkCols;
    float squares = first.squares();
#pragma unroll 1
    for (int col = threadIdx.x * kChunkCols + stride; col < cols; col += stride)
      squares += load<Chunk>(branch + col).squares();
    of_warp[warp_id()] = warp_reduce(squares, Sum{});
    __syncthreads();
    const float share = lane_id() * kWarp < blockDim.x ? of_warp[lane_id()] : 0;
    return norm_gain(sum.norm, warp_reduce(share, Sum{}), cols);
  }

  GPU_INLINE SharedTile<2 * kGroupSize> rows(unsigned window) const {
    return {windows_[window].values};
  }

  GPU_INLINE void put(unsigned chunk, uint4 halves, float row_scale) const {
    store(rows(chunk / kWarp).at(lane_id() / 4, lane_id() % 4), halves);
    windows_[chunk / kWarp].row_scale = row_scale;
  }

  GPU_INLINE void put_weighted(unsigned chunk, Chunk x, const Chunk& weight) const {
    const float squares = warp_reduce(x.squares(), Sum{});
#pragma unroll
    for (int i = 0; i < kChunkCols; ++i) x.at[i] *= weight.at[i];
    const float weighted_squares = warp_reduce(x.squares(), Sum{});
    // The scale is only a bound, so an approximate square root will do.
    const float row_scale = row_scale_for(weighted_squares * rsqrtf(weighted_squares));
    const float scale = __fdividef(1, row_scale);
    const auto pair = [&](int i) { return pack_halves(x.at[i] * scale, x.at[i + 1] * scale); };
    put(chunk, {pair(0), pair(2), pair(4), pair(6)}, row_scale);
    windows_[chunk / kWarp].squares = squares;
    windows_[chunk / kWarp].weighted_squares = weighted_squares;
  }

  Window* windows_;
};

}  // namespace tessera::gpu
