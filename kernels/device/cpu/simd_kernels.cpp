// The SIMD kernels, compiled for a few instruction sets. The best is chosen at run time.
#include "kernels/arch/cpu/targets.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/device/cpu/simd_kernels.cpp"
#include <hwy/foreach_target.h>  // Includes this file again for each target.

#include <algorithm>
#include <cmath>
#include <memory>

#include "kernels/attention/cpu/attention-inl.h"
#include "kernels/device/cpu/kernel_set.h"
#include "kernels/gemm/cpu/gemm-inl.h"
#include "kernels/quant/quantise.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

class SimdKernels final : public KernelSet {
 public:
  explicit SimdKernels(Context& context)
      : context_(context), gemm_(context), attention_(context), scalar_(scalar_kernels(context)) {}

  std::string instructions() const override {
    return HWY_TARGET == HWY_AVX3_DL ? "AVX-512" : hwy::TargetName(HWY_TARGET);
  }

  int lanes() const override { return kLanes; }

  std::unique_ptr<CpuMatrix> load(std::span<const HostMatrix> parts, Form form) override {
    widest_ = std::max(widest_, form.blocks * parts.front().cols);
    return std::make_unique<PackedMatrix>(parts, form, kLanes, context_);
  }

  void reserve(int rows) override { gemm_.reserve(rows, widest_); }

  void grouped_gemm(std::span<const GemmArgs> group, Epilogue epilogue) override {
    gemm_.run(group, epilogue);
  }

  void attention(const AttentionArgs& args) override {
    if (Attention::supports(args.batch.shape()))
      attention_.run(args);
    else
      scalar_->attention(args);
  }

  void normalise(std::span<const float> x, Norm norm, float* out) const override {
    if (norm.weight == nullptr) return scalar_->normalise(x, norm, out);
    Floats squares = hn::Zero(kF32);
    for (size_t i = 0; i < x.size(); i += kLanes) {
      const Floats values = load_up_to(&x[i], x.size() - i);
      squares = hn::MulAdd(values, values, squares);
    }
    const float mean = hn::ReduceSum(kF32, squares) / static_cast<float>(x.size());
    const Floats gain = hn::Set(kF32, 1 / std::sqrt(mean + norm.eps));
    for (size_t i = 0; i < x.size(); i += kLanes) {
      const size_t left = x.size() - i;
      store_up_to(
          hn::Mul(hn::Mul(load_up_to(&x[i], left), gain), load_up_to(norm.weight + i, left)),
          out + i, left);
    }
  }

  void soft_cap(std::span<float> x, float cap) const override {
    const Floats limit = hn::Set(kF32, cap);
    for (size_t i = 0; i < x.size(); i += kLanes) {
      const Floats values = load_up_to(&x[i], x.size() - i);
      const Floats capped = hn::Mul(limit, hn::Tanh(kF32, hn::Div(values, limit)));
      store_up_to(hn::IfThenElse(hn::IsNaN(values), values, capped), &x[i], x.size() - i);
    }
  }

  void to_f16(std::span<const float> x, uint16_t* out) const override {
    const hn::Rebind<hwy::float16_t, decltype(kF32)> halves;
    const hn::Rebind<uint16_t, decltype(kF32)> bits;
    size_t i = 0;
    for (; i + kLanes <= x.size(); i += kLanes)
      hn::StoreU(hn::BitCast(bits, hn::DemoteTo(halves, hn::LoadU(kF32, &x[i]))), bits, out + i);
    scalar_->to_f16(x.subspan(i), out + i);
  }

  uint16_t to_q8(const float* x, int8_t* codes) const override {
    const hn::Rebind<int8_t, decltype(kF32)> bytes;
    const uint16_t scale = float_to_f16(largest_in_group(x) / 127);
    const Floats step = hn::Set(kF32, scale == 0 ? 1 : f16_to_float(scale));
    for (size_t i = 0; i < kGroupSize; i += kLanes) {
      const Floats level =
          hn::Clamp(hn::Div(hn::LoadU(kF32, x + i), step), hn::Set(kF32, -127), hn::Set(kF32, 127));
      hn::StoreU(hn::DemoteTo(bytes, hn::NearestInt(level)), bytes, codes + i);
    }
    return scale;
  }

  double sum_exp(std::span<const float> x, float shift) const override {
    constexpr size_t kRun = 16 * kLanes;  // Longer sums would lose small terms in f32.
    double sum = 0;
    for (; x.size() >= kRun; x = x.subspan(kRun)) {
      Floats sums = hn::Zero(kF32);
      for (size_t i = 0; i < kRun; i += kLanes)
        sums = hn::Add(sums, exp_or_zero(hn::Sub(hn::LoadU(kF32, &x[i]), hn::Set(kF32, shift))));
      sum += hn::ReduceSum(kF32, sums);
    }
    return sum + scalar_->sum_exp(x, shift);
  }

 private:
  Context& context_;
  GemmKernel gemm_;
  Attention attention_;
  std::unique_ptr<KernelSet> scalar_;  // For what does not fill a vector.
  int widest_ = 0;
};

std::unique_ptr<KernelSet> make_kernels(Context& context) {
  return std::make_unique<SimdKernels>(context);
}

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::cpu {

HWY_EXPORT(make_kernels);

std::unique_ptr<KernelSet> simd_kernels(Context& context) {
  return HWY_DYNAMIC_DISPATCH(make_kernels)(context);
}

}  // namespace tessera::cpu
#endif
