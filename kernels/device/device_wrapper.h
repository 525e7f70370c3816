// A Device that passes every call on to another, as a base for those that time or check some.
#pragma once

#include <memory>
#include <utility>

#include "kernels/device/copy_stream.h"
#include "kernels/device/device.h"
#include "kernels/device/port.h"
#include "kernels/offload/offload.h"

namespace tessera {

class DeviceWrapper : public Device {
 public:
  explicit DeviceWrapper(std::unique_ptr<Device> device) : device_(std::move(device)) {}

  const DeviceInfo& info() const override { return device_->info(); }
  size_t free_memory() const override { return device_->free_memory(); }
  Trace take_trace() override { return device_->take_trace(); }

  Buffer allocate(size_t bytes) override { return device_->allocate(bytes); }
  Buffer allocate_host(size_t bytes) override { return device_->allocate_host(bytes); }
  std::unique_ptr<Event> create_event(Timing timing) override {
    return device_->create_event(timing);
  }
  std::unique_ptr<Port> open_port() override { return device_->open_port(); }
  std::unique_ptr<CopyStream> open_copy_stream() override { return device_->open_copy_stream(); }
  std::unique_ptr<Offload> open_offload(const OffloadOptions& options) override {
    return device_->open_offload(options);
  }
  std::unique_ptr<Batch> create_batch(HeadShape shape, BatchLimits limits) override {
    return device_->create_batch(shape, limits);
  }
  std::unique_ptr<Matrix> load_matrix(std::span<const HostMatrix> parts) override {
    return device_->load_matrix(parts);
  }
  std::unique_ptr<Matrix> load_gated(const HostMatrix& gate, const HostMatrix& up,
                                     Activation activation) override {
    return device_->load_gated(gate, up, activation);
  }
  std::unique_ptr<Matrix> load_diagonal(const HostMatrix& rows, int blocks) override {
    return device_->load_diagonal(rows, blocks);
  }
  std::unique_ptr<Experts> load_experts(std::span<const HostExpert> experts, int top_k,
                                        Activation activation) override {
    return device_->load_experts(experts, top_k, activation);
  }
  Sleeper* enable_sleep() override { return device_->enable_sleep(); }
  void reserve(int rows) override { device_->reserve(rows); }
  size_t activation_bytes(int rows, int cols) const override {
    return device_->activation_bytes(rows, cols);
  }
  size_t workspace_bytes(const WorkspaceQuery& query) const override {
    return device_->workspace_bytes(query);
  }
  PeakRates measure_peak_rates() override { return device_->measure_peak_rates(); }

  void set_phase(Phase phase) override { device_->set_phase(phase); }
  void run(const Op& op) override { device_->run(op); }
  void upload(void* to, const void* from, size_t bytes) override {
    device_->upload(to, from, bytes);
  }
  void download(void* to, const void* from, size_t bytes) override {
    device_->download(to, from, bytes);
  }
  void copy(void* to, const void* from, size_t bytes) override { device_->copy(to, from, bytes); }
  void zero(void* to, size_t bytes) override { device_->zero(to, bytes); }
  void synchronize() override { device_->synchronize(); }
  void replay(uint64_t key, const std::function<void()>& ops) override {
    device_->replay(key, ops);
  }
  void graph_break(const std::function<void()>& work) override { device_->graph_break(work); }

 protected:
  std::unique_ptr<Device> device_;
};

}  // namespace tessera
