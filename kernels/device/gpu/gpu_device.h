// A Device on a GPU of either vendor: it owns the memory and the stream.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>

#include "kernels/attention/gpu/batch.h"
#include "kernels/device/device.h"
#include "kernels/device/gpu/gpu_sleeper.h"
#include "kernels/device/gpu/graph.h"
#include "kernels/device/gpu/kernel_set.h"
#include "kernels/device/gpu/transfers.h"
#include "kernels/device/gpu/unified_memory.h"
#include "kernels/device/op_states.h"

namespace tessera::gpu {

// Takes over those of a device's ops whose weights lie elsewhere.
class OpHook {
 public:
  virtual ~OpHook() = default;

  virtual void begin_pass() = 0;
  virtual bool try_run(const Op& op) = 0;
};

class GpuDevice final : public Device {
 public:
  GpuDevice(int index, const Card& card, const KernelSet& kernels, const DeviceOptions& options);

  // For the self-test at start-up, which tries kernels and keeps those that pass.
  void use(const KernelSet& kernels);
  void report(std::string line) { info_.self_test.push_back(std::move(line)); }

  // For the ops' folders, and the port.
  Stream& stream();  // Makes this the calling thread's device first.
  const KernelSet& kernels() const { return kernels_; }
  void multiply(const Gemm& gemm);
  void set_hook(OpHook* hook) { hook_ = hook; }
  template <class State>
  State& state() {
    return states_.get<State>(*this);
  }
  // Holds the two results of a gated GEMM whose gate and up rows are not interleaved.
  float* gate_then_up() const { return static_cast<float*>(gate_then_up_.get()); }
  void download_pinned(void* to, const void* from, size_t bytes);
  // Call this after loading `parts` for GEMMs that quantise up to `cols` values for each token.
  void note_loaded(std::span<const HostMatrix> parts, int cols);

  const DeviceInfo& info() const override { return info_; }
  size_t free_memory() const override;
  Trace take_trace() override;

  Buffer allocate(size_t bytes) override;
  Buffer allocate_host(size_t bytes) override;
  std::unique_ptr<Event> create_event(Timing timing) override;
  std::unique_ptr<Port> open_port() override;
  std::unique_ptr<CopyStream> open_copy_stream() override;
  std::unique_ptr<Offload> open_offload(const OffloadOptions& options) override;
  std::unique_ptr<Batch> create_batch(HeadShape shape, BatchLimits limits) override;
  std::unique_ptr<Matrix> load_matrix(std::span<const HostMatrix> parts) override;
  std::unique_ptr<Matrix> load_gated(const HostMatrix& gate, const HostMatrix& up,
                                     Activation activation) override;
  std::unique_ptr<Matrix> load_diagonal(const HostMatrix& rows, int blocks) override;
  std::unique_ptr<Experts> load_experts(std::span<const HostExpert> experts, int top_k,
                                        Activation activation) override;
  Sleeper* enable_sleep() override;
  void reserve(int rows) override;
  size_t activation_bytes(int rows, int cols) const override { return HalfRows::bytes(rows, cols); }
  size_t workspace_bytes(const WorkspaceQuery& query) const override;
  PeakRates measure_peak_rates() override;

  void set_phase(Phase phase) override;
  void run(const Op& op) override;
  void upload(void* to, const void* from, size_t bytes) override;
  void download(void* to, const void* from, size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void zero(void* to, size_t bytes) override;
  void synchronize() override;
  void replay(uint64_t key, const std::function<void()>& ops) override;
  void graph_break(const std::function<void()>& work) override;

 private:
  int index_;
  DeviceInfo info_;
  // At start-up, if the card shares the host's memory.
  std::optional<MemoryReport> unified_memory_;
  size_t withheld_ = 0;  // Of the free memory, by DeviceOptions::cap.
  KernelSet kernels_;
  OpHook* hook_ = nullptr;
  Owned<StreamHandle> handle_;
  Stream stream_;
  std::atomic<int64_t> waits_ = 0;
  std::unique_ptr<GpuSleeper> sleeper_;  // Before the buffers, which it must outlive.
  Uploader uploader_;
  std::unordered_map<uint64_t, Graph> graphs_;

  int widest_input_ = 0;
  int widest_gate_then_up_ = 0;
  Buffer scratch_, gate_then_up_;

  std::set<std::string> kernels_run_;
  Buffer key_tiles_loaded_;
  int64_t downloads_ = 0;

  OpStates states_;
};

// Specialised in each op's folder.
template <class AnyOp>
void execute(GpuDevice& device, const AnyOp& op);
template <class Query>
size_t workspace_size(const Query& query);

inline const GpuMatrix& own(const Matrix& matrix) { return static_cast<const GpuMatrix&>(matrix); }
inline const BatchView& own(const Batch& batch) {
  return static_cast<const GpuBatch&>(batch).view();
}

}  // namespace tessera::gpu
