// The SIMD GEMM, plain and gated. A task is a tile of tokens against a run of strips.
#if defined(TESSERA_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_GEMM_INL_H
#undef TESSERA_GEMM_INL_H
#else
#define TESSERA_GEMM_INL_H
#endif

#include <algorithm>
#include <vector>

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

  void reserve(int rows, int cols) { reserve(static_cast<size_t>(rows) * (cols / kGroupSize)); }

  void run(std::span<const GemmArgs> group, Epilogue epilogue) {
    cut_into_tiles(group);
    const auto tiles = static_cast<int>(tiles_.size());
    if (tiles == 0) return;
    const PackedMatrix& first = packed(group.front());
    context_.ran(first.has_quantised() ? "gemm/simd-int8" : "gemm/simd-f32");
    const int tiles_at_once = ceil_div(kTaskFloats, tiles_[0].x.rows * tiles_[0].x.cols);
    context_.pool.run(ceil_div(tiles, tiles_at_once), [&](int task, int /*thread*/) HWY_ATTR {
      for (int i = task * tiles_at_once; i < std::min(tiles, (task + 1) * tiles_at_once); ++i)
        if (tiles_[i].int8 != nullptr) quantise(tiles_[i]);
    });
    const int runs = std::min(strips_of(group.front(), epilogue).count,
                              ceil_div(count_tasks(first.bytes()), tiles));
    context_.pool.run(tiles * runs, [&](int task, int /*thread*/) HWY_ATTR {
      const Tile& tile = tiles_[task / runs];
      const auto [start, count] = strips_of(*tile.gemm, epilogue);
      const int run = task % runs;
      for (int strip = count * run / runs; strip < count * (run + 1) / runs; ++strip)
        compute(tile, packed(*tile.gemm), start + strip, tile.gemm->out, epilogue);
    });
  }

 private:
  static constexpr int kTileTokens = 24;     // A tile's activations stay in the second-level cache.
  static constexpr int kTaskFloats = 16384;  // Quantising fewer would not repay a fork.

  struct Tile {
    const GemmArgs* gemm;
    int first;
    Tensor x;
    Int8Group* int8;  // [group][token], if the weights are quantised.
  };

  struct Strips {
    int first, count;
  };

  static const PackedMatrix& packed(const GemmArgs& gemm) {
    return static_cast<const PackedMatrix&>(*gemm.w);
  }

  static Strips strips_of(const GemmArgs& gemm, Epilogue epilogue) {
    const auto all =
        static_cast<int>(packed(gemm).strips().size()) / (epilogue == Epilogue::kGate ? 2 : 1);
    const int first = gemm.first_col / kStripRows;
    return {first, (gemm.out.cols < gemm.w->rows() ? gemm.out.cols / kStripRows : all) - first};
  }

  // Many tasks even out the threads' loads, but each starts with nothing prefetched.
  int count_tasks(size_t matrix_bytes) const {
    constexpr size_t kTaskBytes = 96 << 10, kMinPerThread = 3, kMaxPerThread = 16;
    const size_t threads = context_.pool.threads();
    const size_t work = matrix_bytes * tiles_.size() * tiles_[0].x.rows;
    return static_cast<int>(threads *
                            std::clamp(work / threads / kTaskBytes, kMinPerThread, kMaxPerThread));
  }

  void reserve(size_t groups) {
    if (groups <= capacity_) return;
    int8_ = allocate_lazily(groups * sizeof(Int8Group));
    capacity_ = groups;
  }

  void cut_into_tiles(std::span<const GemmArgs> group) {
    const auto groups_in = [](Tensor x) {
      return static_cast<size_t>(x.rows) * x.cols / kGroupSize;
    };
    size_t groups = 0;
    for (const GemmArgs& gemm : group) groups += groups_in(gemm.x);
    reserve(groups);
    auto* next = static_cast<Int8Group*>(int8_.get());
    tiles_.clear();
    for (const GemmArgs& gemm : group) {
      for (int first = 0; first < gemm.x.rows; first += kTileTokens) {
        const Tensor x{row_of(gemm.x, first), std::min(kTileTokens, gemm.x.rows - first),
                       gemm.x.cols};
        tiles_.push_back({&gemm, first, x, packed(gemm).has_quantised() ? next : nullptr});
        next += groups_in(x);
      }
    }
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
  std::vector<Tile> tiles_;
};

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
