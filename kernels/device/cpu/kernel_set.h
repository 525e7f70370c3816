// The ops that have a scalar and a SIMD version. On the CPU Activations are dense f32, like a
// Tensor.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "kernels/attention/cpu/batch.h"
#include "kernels/device/host.h"
#include "kernels/device/thread_pool.h"
#include "kernels/device/types.h"
#include "kernels/quant/tensor_type.h"

namespace tessera::cpu {

inline float* row_of(Tensor x, int row) { return x.data + static_cast<size_t>(row) * x.cols; }

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// SiLU and GELU are both the gate times a sigmoid.
inline float activated(Activation activation, float gate, float up) {
  constexpr float kGeluSlope = 1.595769122F;  // 2 sqrt(2 / pi)
  gate = std::min(gate, activation.limit);
  const bool gelu = activation.curve == Activation::Curve::kGelu;
  const float sigmoid_input = gelu ? kGeluSlope * gate * (1 + 0.044715F * gate * gate) : gate;
  return gate / (1 + std::exp(-sigmoid_input)) *
         std::clamp(up, -activation.limit, activation.limit);
}

// What the kernels of one device share.
struct Context {
  Context(int threads, bool trace) : pool(threads), tracing(trace) {}

  void ran(const char* kernel) {
    if (tracing) kernels.insert(kernel);
  }
  void loaded_key_tile() {
    if (tracing) ++key_tiles_loaded;
  }

  ThreadPool pool;
  std::function<Buffer(size_t)> allocate_weights = allocate_dense;  // Zeroed.
  Phase phase = Phase::kPrefill;
  bool tracing;
  std::set<std::string> kernels;
  std::atomic<int64_t> key_tiles_loaded = 0;
};

// Floats for each of several users, on cache lines of their own. It only grows, so a warm op does
// not allocate.
class Scratch {
 public:
  void reserve(size_t users, size_t floats) {
    stride_ = (floats + kLineFloats - 1) / kLineFloats;
    if (lines_.size() < stride_ * users) lines_.resize(stride_ * users);
  }
  float* of(size_t user) { return reinterpret_cast<float*>(lines_.data() + user * stride_); }

 private:
  static constexpr size_t kLineFloats = 16;
  struct alignas(64) Line {
    float floats[kLineFloats];
  };

  std::vector<Line> lines_;
  size_t stride_ = 0;
};

// What a GEMM does with its result. With kGate, a matrix's two parts are the gate and the up
// projection.
enum class Epilogue : uint8_t { kStore, kAdd, kGate };

// How a matrix's parts combine in a GEMM.
struct Form {
  int rows = 0;           // The width of the result.
  int blocks = 1;         // If above 1, block-diagonal: part i reads run i of the input.
  Activation activation;  // For Epilogue::kGate.
};

class CpuMatrix : public Matrix {
 public:
  CpuMatrix(Form form, int cols) : Matrix(form.rows, cols), form_(form) {}

  virtual void read_row(int row, float* out) const = 0;

  Activation activation() const { return form_.activation; }
  // The column of the input at which a row starts.
  int first_col(int row) const {
    return form_.blocks == 1 ? 0 : row / (rows() / form_.blocks) * cols();
  }

 private:
  Form form_;
};

// out = x w^T, for the columns of `out` from `first_col` on, which is a multiple of 32.
struct GemmArgs {
  Tensor x;
  const CpuMatrix* w = nullptr;
  Tensor out;
  int first_col = 0;
};

struct AttentionArgs {
  Tensor queries;
  const AttentionOptions& options;  // Its `cos_sin` is left to the caller.
  const CpuBatch& batch;
  KvLayer cache;
  Tensor out;
};

class KernelSet {
 public:
  virtual ~KernelSet() = default;

  virtual std::string instructions() const = 0;  // "AVX2"
  virtual int lanes() const = 0;                 // Floats in a vector.

  virtual std::unique_ptr<CpuMatrix> load(std::span<const HostMatrix> parts, Form form) = 0;
  virtual void reserve(int rows) = 0;
  // Independent GEMMs, which share the threads as one would.
  virtual void grouped_gemm(std::span<const GemmArgs> group, Epilogue epilogue) = 0;
  void gemm(const GemmArgs& one, Epilogue epilogue) { grouped_gemm({&one, 1}, epilogue); }
  virtual void attention(const AttentionArgs& args) = 0;

  // Steps of other ops, on one vector. Any thread may call them. `out` may be `x`.
  virtual void normalise(std::span<const float> x, Norm norm, float* out) const = 0;
  virtual void soft_cap(std::span<float> x, float cap) const = 0;
  virtual void to_f16(std::span<const float> x, uint16_t* out) const = 0;
  // Quantises one group. Returns its scale, which is NaN if a value is.
  virtual uint16_t to_q8(const float* x, int8_t* codes) const = 0;
  // Sums exp(x - shift), for x <= shift.
  virtual double sum_exp(std::span<const float> x, float shift) const = 0;
};

std::unique_ptr<KernelSet> scalar_kernels(Context& context);
std::unique_ptr<KernelSet> simd_kernels(Context& context);

}  // namespace tessera::cpu
