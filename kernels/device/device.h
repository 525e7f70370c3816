// A processor with its memory and one ordered stream of work.
//
// Ops are enqueued: they neither allocate nor wait. One thread at a time uses a device. Failures
// are thrown as std::runtime_error, with a message fit to show a user.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "kernels/device/op.h"
#include "kernels/quant/tensor_type.h"

namespace tessera {

class CopyStream;
class Offload;
class Port;
class Sleeper;
struct OffloadOptions;

// Memory that frees itself, aligned to 256 bytes. It must not outlive its device.
using Buffer = std::shared_ptr<void>;

// On a GPU, work that follows a timed event starts later.
enum class Timing : uint8_t { kOff, kOn };

// A point in a device's stream.
class Event {
 public:
  virtual ~Event() = default;

  virtual void record() = 0;
  virtual bool done() const = 0;
  virtual void wait() const = 0;
  virtual double seconds_since(const Event& earlier) const = 0;  // Both timed and done.
};

// The most VRAM that the process may take on a card, its context included. A zero sets no limit.
struct MemoryCap {
  size_t bytes = 0;
  double share = 0;  // Of the card's memory.
};

struct DeviceOptions {
  std::string kernels = "auto";
  int threads = 0;     // Of the CPU; 0: one for each core.
  bool trace = false;  // Keep a Trace.
  MemoryCap cap;       // Of a GPU. Device::free_memory() keeps within it.
};

struct DeviceInfo {
  std::string name;         // As --device takes it: "cpu", "cuda:0".
  std::string description;  // "NVIDIA H100 80GB HBM3 (sm_90)"
  std::string kernels;      // The set in use, never "auto".
  size_t total_memory = 0;
  bool shares_host_memory = false;  // A GPU whose memory is the host's RAM.
  bool sees_peer_writes = false;    // A kernel that polls its memory notices another card's stores.
  bool has_fp8 = false;             // It takes weights of kFp8Type.
  // For a GPU, its memory's clock times its bus width. It ranks one vendor's cards, and never
  // varies.
  double rated_bandwidth = 0;
  std::vector<std::string> self_test;  // One line for each kernel checked at start-up.
};

// What really ran, so that a test can tell a fast kernel from its fallback.
struct Trace {
  std::set<std::string> kernels;  // "gemm/wgmma", "attention/scalar"
  int64_t key_tiles_loaded = 0;   // Counted inside the attention kernels, over all KV heads.
  int64_t downloads = 0;
  int64_t waits = 0;  // Times that the host waited for the stream.
};

// The best rates of kernels that do nothing else; 0 where there is no such kernel.
struct PeakRates {
  double bytes_per_second = 0;  // Read from memory.
  double f16_flops = 0;
  double int8_ops = 0;  // If the kernel set's large-batch GEMM is in int8.
};

// Turns a file's weights into those that ops take. These may allocate and wait.
class WeightLoader {
 public:
  virtual ~WeightLoader() = default;

  // Stacks the parts' rows; their types may differ. The parts are not needed afterwards.
  virtual std::unique_ptr<Matrix> load_matrix(std::span<const HostMatrix> parts) = 0;
  virtual std::unique_ptr<Matrix> load_gated(const HostMatrix& gate, const HostMatrix& up,
                                             Activation activation) = 0;
  // A block-diagonal matrix: run i of `blocks` equal runs of rows reads run i of the input.
  virtual std::unique_ptr<Matrix> load_diagonal(const HostMatrix& rows, int blocks) = 0;
  // One layer's experts, of which each row uses `top_k`.
  virtual std::unique_ptr<Experts> load_experts(std::span<const HostExpert> experts, int top_k,
                                                Activation activation) = 0;
};

class Device : public WeightLoader {
 public:
  virtual const DeviceInfo& info() const = 0;
  virtual size_t free_memory() const = 0;
  virtual Trace take_trace() = 0;  // Waits for the stream.

  // Setting up. These may allocate and wait.

  virtual Buffer allocate(size_t bytes) = 0;
  virtual Buffer allocate_host(size_t bytes) = 0;  // For download() to write to.
  virtual std::unique_ptr<Event> create_event(Timing timing) = 0;
  virtual std::unique_ptr<Port> open_port() = 0;
  virtual std::unique_ptr<CopyStream> open_copy_stream() = 0;
  // Throws if the device has no attention for this shape.
  virtual std::unique_ptr<Batch> create_batch(HeadShape shape, BatchLimits limits) = 0;
  // Null on the CPU. A GPU has one at most, which must not outlive it.
  virtual std::unique_ptr<Offload> open_offload(const OffloadOptions& options) = 0;
  // Lets the memory that is allocated from now on sleep. No other device may use that memory. The
  // result lives as long as the device, and is null if it cannot sleep.
  virtual Sleeper* enable_sleep() { return nullptr; }
  // Sizes the scratch memory for the weights loaded so far, and ops of up to `rows` rows. It comes
  // before the first op that reads them.
  virtual void reserve(int rows) = 0;
  virtual size_t activation_bytes(int rows, int cols) const = 0;  // Grows with both.
  virtual size_t workspace_bytes(const WorkspaceQuery& query) const = 0;
  virtual PeakRates measure_peak_rates() { return {}; }

  // Work on the stream.

  virtual void set_phase(Phase phase) = 0;  // Of the rows of all later ops. At first, prefill.
  virtual void run(const Op& op) = 0;
  virtual void upload(void* to, const void* from, size_t bytes) = 0;  // `from` is free at once.
  virtual void download(void* to, const void* from, size_t bytes) = 0;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;  // Within the device.
  virtual void zero(void* to, size_t bytes) = 0;
  virtual void synchronize() = 0;
  // Runs `ops`, or replays the graph captured from an earlier call with the same key. Calls that
  // share a key must enqueue the same ops with the same arguments, and copy nothing. Their batches
  // decode the same number of rows: either always in one-token spans, or always with a longer one.
  virtual void replay(uint64_t key, const std::function<void()>& ops) = 0;
  // Calls `work`. Under capture, the graph breaks here: it keeps `work` and calls it at this point
  // of every replay, so it may copy and use ports. What it refers to must outlive the graph.
  virtual void graph_break(const std::function<void()>& work) { work(); }
};

// The devices that this build can use here, best first; "cpu" is always last.
std::vector<std::string> device_names();

// The values of DeviceOptions::kernels that a device can run, "auto" aside, best first.
std::vector<std::string> kernel_sets(const std::string& device);

std::unique_ptr<Device> open_device(const std::string& name, const DeviceOptions& options = {});

}  // namespace tessera
