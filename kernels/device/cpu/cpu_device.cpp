#include "kernels/device/cpu/cpu_device.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "kernels/device/copy_stream.h"
#include "kernels/device/host.h"
#include "kernels/device/port.h"
#include "kernels/device/sleeper.h"
#include "kernels/moe/cpu/moe.h"
#include "kernels/offload/offload.h"

namespace tessera::cpu {
namespace {

class ClockEvent final : public Event {
 public:
  explicit ClockEvent(int64_t& waits) : waits_(&waits) {}

  void record() override { time_ = std::chrono::steady_clock::now(); }
  bool done() const override { return true; }
  void wait() const override { ++*waits_; }
  double seconds_since(const Event& earlier) const override {
    return std::chrono::duration<double>(time_ - static_cast<const ClockEvent&>(earlier).time_)
        .count();
  }

 private:
  int64_t* waits_;
  std::chrono::steady_clock::time_point time_;
};

// CPU ops are synchronous, so the calling thread itself waits for an event.
class CpuPort final : public Port {
 public:
  explicit CpuPort(Device& device) : device_(device) {}

  void await(const Event& event) override {
    if (!event.done()) event.wait();
  }
  void fetch(void* to, const void* from, size_t bytes) override { device_.upload(to, from, bytes); }
  void deposit(void* to, const void* from, size_t bytes) override {
    device_.download(to, from, bytes);
  }
  bool connect(const Port& /*peer*/) override { return false; }
  void push(const Port& /*peer*/, void* /*to*/, const void* /*from*/, size_t /*bytes*/) override {
    throw std::logic_error("the CPU has no peers");
  }

 private:
  Device& device_;
};

class CpuCopyStream final : public CopyStream {
 public:
  std::unique_ptr<Event> create_event(Timing /*timing*/) override {
    return std::make_unique<ClockEvent>(waits_);
  }
  void await(const Event& event) override {
    if (!event.done()) event.wait();
  }
  void fetch(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void deposit(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

 private:
  int64_t waits_ = 0;
};

// The weights are in host memory already, so only what is disposable goes.
class CpuSleeper final : public Sleeper {
 public:
  Buffer allocate(size_t bytes) {
    Buffer buffer = allocate_lazily(bytes);
    if (contents_ == Contents::kDisposable) disposable_.emplace_back(buffer, bytes);
    return buffer;
  }

  void set_contents(Contents contents) override { contents_ = contents; }
  size_t host_bytes() const override { return 0; }
  size_t device_bytes() const override { return 0; }
  bool has_room_to_wake(size_t /*besides*/) const override { return true; }
  void sleep() override {
    for (const auto& [known, bytes] : disposable_)
      if (const Buffer buffer = known.lock()) madvise(buffer.get(), bytes, MADV_DONTNEED);
  }
  void wake() override {}

 private:
  Contents contents_ = Contents::kState;
  std::vector<std::pair<std::weak_ptr<void>, size_t>> disposable_;
};

class HostDevice final : public CpuDevice {
 public:
  explicit HostDevice(const DeviceOptions& options) : CpuDevice(options) {
    const int threads = context_.pool.threads();
    info_ = {.name = "cpu",
             .description = fmt::format("{} ({}, {} thread{})", Host().processor(),
                                        kernels_->instructions(), threads, threads == 1 ? "" : "s"),
             .kernels = options.kernels,
             .total_memory = Host().total_memory()};
  }

  const DeviceInfo& info() const override { return info_; }
  size_t free_memory() const override { return Host().free_memory(); }
  Trace take_trace() override {
    return {std::exchange(context_.kernels, {}), context_.key_tiles_loaded.exchange(0),
            std::exchange(downloads_, 0), std::exchange(waits_, 0)};
  }

  Sleeper* enable_sleep() override { return &sleeper_; }
  Buffer allocate(size_t bytes) override { return sleeper_.allocate(bytes); }
  Buffer allocate_host(size_t bytes) override { return allocate_lazily(bytes); }
  std::unique_ptr<Event> create_event(Timing /*timing*/) override {
    return std::make_unique<ClockEvent>(waits_);
  }
  std::unique_ptr<Port> open_port() override { return std::make_unique<CpuPort>(*this); }
  std::unique_ptr<CopyStream> open_copy_stream() override {
    return std::make_unique<CpuCopyStream>();
  }
  std::unique_ptr<Offload> open_offload(const OffloadOptions& /*options*/) override { return {}; }

  std::unique_ptr<Batch> create_batch(HeadShape shape, BatchLimits limits) override {
    if (std::min({shape.heads, shape.kv_heads, shape.size}) <= 0 ||
        shape.heads % shape.kv_heads != 0 || shape.size % 2 != 0)
      throw std::runtime_error(
          fmt::format("cpu has no attention for {} heads of size {} on {} KV heads", shape.heads,
                      shape.size, shape.kv_heads));
    return std::make_unique<CpuBatch>(shape, limits, context_.phase);
  }

  std::unique_ptr<Matrix> load_matrix(std::span<const HostMatrix> parts) override {
    int rows = 0;
    for (const HostMatrix& part : parts) rows += part.rows;
    return load(parts, {rows});
  }

  std::unique_ptr<Matrix> load_gated(const HostMatrix& gate, const HostMatrix& up,
                                     Activation activation) override {
    if (gate.rows != up.rows)
      throw std::runtime_error("a gate and its up projection differ in size");
    return load(std::array{gate, up}, {.rows = gate.rows, .activation = activation});
  }

  std::unique_ptr<Matrix> load_diagonal(const HostMatrix& rows, int blocks) override {
    return load(equal_runs(rows, blocks), {rows.rows, blocks});
  }

  std::unique_ptr<Experts> load_experts(std::span<const HostExpert> experts, int top_k,
                                        Activation activation) override {
    return cpu::load_experts(*this, experts, top_k, activation);
  }

  void reserve(int rows) override {
    kernels_->reserve(rows);
    reserve_moe(*this, rows);
  }
  size_t activation_bytes(int rows, int cols) const override { return sizeof(float) * rows * cols; }
  size_t workspace_bytes(const WorkspaceQuery& query) const override {
    return std::visit([](const auto& own) { return workspace_size(own); }, query);
  }

  // It reads a byte of each cache line. Some processors do best on one run of addresses at a time,
  // and some on several, so the passes alternate.
  PeakRates measure_peak_rates() override {
    constexpr size_t kLineBytes = 64;
    constexpr size_t kPrefetchBytes = 2048;
    constexpr size_t kTaskBytes = size_t{1} << 20;
    constexpr int kTasks = 512;
    const Buffer memory = allocate(kTasks * kTaskBytes + kPrefetchBytes);
    const auto start_of = [&](int task) {
      return static_cast<char*>(memory.get()) + task * kTaskBytes;
    };
    context_.pool.run(
        kTasks, [&](int task, int /*thread*/) { std::memset(start_of(task), 1, kTaskBytes); });
    double least = INFINITY;
    for (int pass = 0; pass < 8; ++pass) {
      const size_t run_bytes = kTaskBytes / (pass % 2 == 0 ? 1 : 4);
      ClockEvent start(waits_);
      ClockEvent end(waits_);
      start.record();
      context_.pool.run(kTasks, [&](int task, int /*thread*/) {
        const char* const bytes = start_of(task);
        for (size_t line = 0; line < run_bytes; line += kLineBytes)
          for (size_t at = line; at < kTaskBytes; at += run_bytes) {
            __builtin_prefetch(bytes + at + kPrefetchBytes);
            static_cast<void>(static_cast<const volatile char*>(bytes)[at]);
          }
      });
      end.record();
      least = std::min(least, end.seconds_since(start));
    }
    return {.bytes_per_second = kTasks * kTaskBytes / least};
  }

  void run(const Op& op) override {
    std::visit([this](const auto& own) { execute(*this, own); }, op);
  }
  void upload(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override {
    ++downloads_;
    copy(to, from, bytes);
  }
  void copy(void* to, const void* from, size_t bytes) override {
    std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
  }
  void zero(void* to, size_t bytes) override { std::memset(to, 0, bytes); }
  void synchronize() override { ++waits_; }
  void replay(uint64_t /*key*/, const std::function<void()>& ops) override { ops(); }

 private:
  std::unique_ptr<Matrix> load(std::span<const HostMatrix> parts, Form form) {
    if (parts.empty()) throw std::runtime_error("a matrix needs at least one part");
    for (const HostMatrix& part : parts) {
      require_weights(part);
      if (part.cols != parts.front().cols)
        throw std::runtime_error("a matrix's rows must be equally long");
    }
    return kernels_->load(parts, form);
  }

  int64_t downloads_ = 0;
  int64_t waits_ = 0;
  DeviceInfo info_;
  CpuSleeper sleeper_;
};

}  // namespace

CpuDevice::CpuDevice(const DeviceOptions& options)
    : context_(options.threads > 0 ? options.threads : Host().cores(), options.trace),
      kernels_(options.kernels == "scalar" ? scalar_kernels(context_) : simd_kernels(context_)) {}

std::vector<std::string> kernel_sets() { return {"simd", "scalar"}; }

std::unique_ptr<Device> open_device(const DeviceOptions& options) {
  return std::make_unique<HostDevice>(options);
}

}  // namespace tessera::cpu
