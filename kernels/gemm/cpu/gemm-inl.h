// The SIMD GEMM, plain and gated. A task is a tile of tokens against a run of strips.
#if defined(TESSERA_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_GEMM_INL_H
#undef TESSERA_GEMM_INL_H
#else
#define TESSERA_GEMM_INL_H
#endif

#include <algorithm>

#include "kernels/arch/cpu/vectors-inl.h"
#include "kernels/device/host.h"
#include "kernels/gemm/cpu/int8_gemm-inl.h"
#include "kernels/gemm/cpu/packed.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

// out[token][kStripRows] = x w^T, for float weights.
template <TensorType kType>
HWY_NOINLINE HWY_FLATTEN void float_strip(const uint8_t* packed, Slice x, float* out) {
  constexpr size_t kVectorBytes = traits_of(kType).block_bytes * kLanes;
  for (size_t row = 0; row < kStripRows; row += 2 * kLanes, packed += 2 * kVectorBytes * x.cols) {
    const auto weights = [&](size_t col, size_t v) HWY_ATTR {
      return load_as_floats<kType>(packed + (2 * col + v) * kVectorBytes);
    };
    in_blocks<6, 4, 2, 1>(x.rows, [&]<size_t kTokens>(size_t first) HWY_ATTR {
      Floats sums[kTokens][2];
      for_each_sum(sums, [](size_t, size_t, Floats& sum) HWY_ATTR { sum = hn::Zero(kF32); });
      accumulate(x.data + first * x.stride, x.stride, 1, weights, x.cols, sums);
      for_each_sum(sums, [&](size_t token, size_t v, Floats& sum) HWY_ATTR {
        hn::Store(sum, kF32, out + (first + token) * kStripRows + row + v * kLanes);
      });
    });
  }
}

// SiLU and GELU are both the gate times a sigmoid. Unlike Min(), comparisons let NaN through.
HWY_INLINE Floats activate(Activation activation, Floats gate, Floats up) {
  const Floats limit = hn::Set(kF32, activation.limit);
  gate = hn::IfThenElse(hn::Gt(gate, limit), limit, gate);
  up = hn::IfThenElse(hn::Gt(hn::Abs(up), limit), hn::CopySign(limit, up), up);
  Floats sigmoid_input = gate;
  if (activation.curve == Activation::Curve::kGelu) {
    constexpr float kSlope = 1.595769122F;  // 2 sqrt(2 / pi)
    sigmoid_input = hn::Mul(gate, hn::MulAdd(hn::Mul(gate, gate), hn::Set(kF32, kSlope * 0.044715F),
                                             hn::Set(kF32, kSlope)));
  }
  const Floats most = hn::Set(kF32, 80);
  const Floats decay = hn::Exp(kF32, hn::Clamp(hn::Neg(sigmoid_input), hn::Neg(most), most));
  return hn::Mul(hn::Div(gate, hn::Add(hn::Set(kF32, 1), decay)), up);
}

class GemmKernel {
 public:
  explicit GemmKernel(Context& context) : context_(context) {}

  void reserve(int rows, int cols) {
    const size_t groups = static_cast<size_t>(rows) * (cols / kGroupSize);
    if (groups <= capacity_) return;
    int8_ = allocate_lazily(groups * sizeof(Int8Group));
    capacity_ = groups;
  }

  void run(Tensor x, const PackedMatrix& w, Tensor out, Epilogue epilogue) {
    const int tiles = ceil_div(x.rows, kTileTokens);
    if (tiles == 0) return;
    context_.ran(w.has_quantised() ? "gemm/simd-int8" : "gemm/simd-f32");
    if (w.has_quantised()) {
      reserve(x.rows, x.cols);
      context_.pool.run(tiles,
                        [&](int tile, int /*thread*/) HWY_ATTR { quantise(tile_of(x, tile)); });
    }
    const auto all = static_cast<int>(w.strips().size()) / (epilogue == Epilogue::kGate ? 2 : 1);
    const int strips = out.cols < w.rows() ? out.cols / kStripRows : all;
    const int runs = std::min(strips, ceil_div(kTasksPerThread * context_.pool.threads(), tiles));
    context_.pool.run(tiles * runs, [&](int task, int /*thread*/) HWY_ATTR {
      const Tile tile = tile_of(x, task / runs);
      const int run = task % runs;
      for (int strip = strips * run / runs; strip < strips * (run + 1) / runs; ++strip)
        compute(tile, w, strip, out, epilogue);
    });
  }

 private:
  static constexpr int kTileTokens = 24;  // A tile's activations stay in the second-level cache.
  static constexpr int kTasksPerThread = 16;

  struct Tile {
    int first;
    Tensor x;
    Int8Group* int8;  // [group][token]
  };

  Tile tile_of(Tensor x, int index) const {
    const int first = index * kTileTokens;
    return {first,
            {row_of(x, first), std::min(kTileTokens, x.rows - first), x.cols},
            int8_ ? static_cast<Int8Group*>(int8_.get()) +
                        static_cast<size_t>(first) * (x.cols / kGroupSize)
                  : nullptr};
  }

  static void quantise(const Tile& tile) {
    for (int token = 0; token < tile.x.rows; ++token)
      for (int col = 0; col < tile.x.cols; col += kGroupSize)
        quantise_group(row_of(tile.x, token) + col,
                       tile.int8[col / kGroupSize * tile.x.rows + token]);
  }

  static void multiply(const Tile& tile, const PackedMatrix& w, const Strip& strip, float* sums) {
    const int first = w.first_col(strip.first_row);
    visit_type(strip.type, [&](auto constant) HWY_ATTR {
      constexpr TensorType kType = decltype(constant)::value;
      if constexpr (is_quantised(kType))
        int8_strip<kType>(strip.data, w.cols(),
                          tile.int8 + static_cast<size_t>(first / kGroupSize) * tile.x.rows,
                          tile.x.rows, sums);
      else
        float_strip<kType>(strip.data, columns(tile.x, first, w.cols()), sums);
    });
  }

  static void compute(const Tile& tile, const PackedMatrix& w, int index, Tensor out,
                      Epilogue epilogue) {
    HWY_ALIGN float sums[kTileTokens * kStripRows];
    HWY_ALIGN float up[kTileTokens * kStripRows];
    const Strip& strip = w.strips()[index];
    multiply(tile, w, strip, sums);
    if (epilogue == Epilogue::kGate)
      multiply(tile, w, w.strips()[w.strips().size() / 2 + index], up);

    const size_t rows = strip.rows;
    for (int token = 0; token < tile.x.rows; ++token) {
      float* to = row_of(out, tile.first + token) + strip.first_row;
      for (size_t row = 0; row < rows; row += kLanes) {
        const size_t at = static_cast<size_t>(token) * kStripRows + row;
        Floats result = hn::Load(kF32, sums + at);
        if (epilogue == Epilogue::kGate)
          result = activate(w.activation(), result, hn::Load(kF32, up + at));
        if (epilogue == Epilogue::kAdd) result = hn::Add(result, load_up_to(to + row, rows - row));
        store_up_to(result, to + row, rows - row);
      }
    }
  }

  Context& context_;
  Buffer int8_;
  size_t capacity_ = 0;
};

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
