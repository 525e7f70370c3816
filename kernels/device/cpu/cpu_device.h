// The CPU as a Device. It is synchronous: an op has finished when its call returns.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "kernels/device/cpu/kernel_set.h"
#include "kernels/device/device.h"
#include "kernels/device/op_states.h"

namespace tessera::cpu {

// What the ops' folders use of the CPU device.
class CpuDevice : public Device {
 public:
  void set_phase(Phase phase) override { context_.phase = phase; }

  Context& context() { return context_; }
  KernelSet& kernels() { return *kernels_; }
  bool uses_simd() const { return info().kernels != "scalar"; }
  Scratch& scratch() { return scratch_; }  // For use within one op.

  template <class State>
  State& state() {
    return states_.get<State>(*this);
  }

  // Calls body(row, thread), in runs of rows that are long enough to repay a fork.
  template <class Body>
  void for_rows(Tensor x, const Body& body) {
    constexpr int kRunFloats = 16384;
    const int run = ceil_div(kRunFloats, x.cols);
    context_.pool.run(ceil_div(x.rows, run), [&](int task, int thread) {
      for (int row = task * run; row < std::min(x.rows, (task + 1) * run); ++row) body(row, thread);
    });
  }

 protected:
  explicit CpuDevice(const DeviceOptions& options);

  Context context_;
  std::unique_ptr<KernelSet> kernels_;

 private:
  Scratch scratch_;
  OpStates states_;
};

// Specialised in each op's folder.
template <class AnyOp>
void execute(CpuDevice& device, const AnyOp& op);
template <class Query>
size_t workspace_size(const Query& query);

inline Tensor dense(Activations x) { return {static_cast<float*>(x.data), x.rows, x.cols}; }

inline const CpuMatrix& own(const Matrix& matrix) { return static_cast<const CpuMatrix&>(matrix); }
inline const CpuBatch& own(const Batch& batch) { return static_cast<const CpuBatch&>(batch); }

std::vector<std::string> kernel_sets();
std::unique_ptr<Device> open_device(const DeviceOptions& options);

}  // namespace tessera::cpu
