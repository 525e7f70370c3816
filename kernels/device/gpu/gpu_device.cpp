#include "kernels/device/gpu/gpu_device.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "kernels/attention/gpu/batch.h"
#include "kernels/device/gpu/port.h"
#include "kernels/device/gpu/short_copy.h"
#include "kernels/device/gpu_backend.h"
#include "kernels/device/host.h"
#include "kernels/moe/gpu/moe.h"
#include "kernels/norm/gpu/rowwise.h"
#include "kernels/offload/gpu/gpu_offload.h"

namespace tessera::gpu {
namespace {

#ifdef TESSERA_HIP
constexpr bool kSeesPeerWrites = false;  // Ordinary allocations are coherent only between kernels.
constexpr bool kCountsPageCacheAsUsed = false;
#else
constexpr bool kSeesPeerWrites = true;
constexpr bool kCountsPageCacheAsUsed = true;
#endif

void select(int index) { check(GPU_API(SetDevice)(index), "selecting the device"); }

Owned<StreamHandle> stream_on(int index) {
  select(index);
  return create_stream();
}

MemoryReport measure_memory(bool unified) {
  MemoryReport memory;
  check(GPU_API(MemGetInfo)(&memory.free, &memory.total), "measuring memory");
  return unified && kCountsPageCacheAsUsed ? with_page_cache(memory, cpu::Host().free_memory())
                                           : memory;
}

// The runtime cannot say what the process's own context takes. It is all that is in use on an idle
// card, and no more than this on any.
constexpr size_t kMaxContextBytes = size_t{640} << 20;

size_t withheld_by(MemoryCap cap, MemoryReport at_start) {
  size_t most = cap.bytes > 0 ? cap.bytes : SIZE_MAX;
  if (cap.share > 0)
    most = std::min(most, static_cast<size_t>(cap.share * static_cast<double>(at_start.total)));
  const size_t context =
      std::min(at_start.total - std::min(at_start.total, at_start.free), kMaxContextBytes);
  return at_start.free - std::min(at_start.free, most - std::min(most, context));
}

}  // namespace

size_t free_memory(int index) {
  select(index);
  return measure_memory(false).free;
}

GpuDevice::GpuDevice(int index, const Card& card, const KernelSet& kernels,
                     const DeviceOptions& options)
    : index_(index),
      info_{.name = fmt::format("{}:{}", backend_name(), index),
            .description = card.description,
            .kernels = kernels.name,
            .shares_host_memory = card.shares_host_memory,
            .sees_peer_writes = kSeesPeerWrites,
            .has_fp8 = kernels.has_fp8,
            .rated_bandwidth = card.rated_bandwidth},
      handle_(stream_on(index)),
      uploader_(handle_.get(), waits_) {
  stream_.handle = handle_.get();
  stream_.multiprocessors = card.multiprocessors;
  stream_.shared_bytes = kernels.shared_bytes;
  stream_.overlap = kernels.overlap;
  use(kernels);
  const MemoryReport memory = measure_memory(card.shares_host_memory);
  info_.total_memory = memory.total;
  if (card.shares_host_memory) unified_memory_ = memory;
  withheld_ = withheld_by(options.cap, memory);
  if (options.trace) {
    key_tiles_loaded_ = allocate(sizeof(*stream_.key_tiles_loaded));
    stream_.kernels_run = &kernels_run_;
    stream_.key_tiles_loaded = static_cast<unsigned long long*>(key_tiles_loaded_.get());
    zero(stream_.key_tiles_loaded, sizeof(*stream_.key_tiles_loaded));
  }
  reserve(1);
}

void GpuDevice::use(const KernelSet& kernels) { kernels_ = kernels; }

Stream& GpuDevice::stream() {
  select(index_);
  return stream_;
}

size_t GpuDevice::free_memory() const {
  select(index_);
  MemoryReport now = measure_memory(info_.shares_host_memory);
  now.free -= std::min(now.free, withheld_);
  return unified_memory_ ? allocatable(now, *unified_memory_, cpu::Host().free_memory()) : now.free;
}

Trace GpuDevice::take_trace() {
  Trace trace{.kernels = std::exchange(kernels_run_, {}), .downloads = downloads_, .waits = waits_};
  if (key_tiles_loaded_) {
    download(&trace.key_tiles_loaded, key_tiles_loaded_.get(), sizeof(trace.key_tiles_loaded));
    zero(key_tiles_loaded_.get(), sizeof(trace.key_tiles_loaded));
  }
  synchronize();
  downloads_ = waits_ = 0;
  return trace;
}

Buffer GpuDevice::allocate(size_t bytes) {
  select(index_);
  if (Buffer own = sleeper_ ? sleeper_->try_allocate(bytes) : nullptr) return own;
  void* memory = nullptr;
  const Status status = GPU_API(Malloc)(&memory, std::max<size_t>(bytes, 1));
  if (status == GPU_API(ErrorMemoryAllocation)) {
    static_cast<void>(GPU_API(GetLastError)());
    throw std::runtime_error(fmt::format(
        "{}: out of memory: cannot allocate {} MiB, with {} MiB free; stop other programs that "
        "use the card, or lower -c, -ub or -np",
        info_.name, bytes >> 20, free_memory() >> 20));
  }
  check(status, "allocating memory");
  return {memory, [](void* owned) { static_cast<void>(GPU_API(Free)(owned)); }};
}

// Where the card's memory is the host's, a copy would free nothing.
Sleeper* GpuDevice::enable_sleep() {
  select(index_);
  if (!sleeper_ && !info_.shares_host_memory) sleeper_ = open_sleeper(*this, index_);
  return sleeper_.get();
}

Buffer GpuDevice::allocate_host(size_t bytes) {
  select(index_);
  return allocate_pinned(std::max<size_t>(bytes, 1));
}

std::unique_ptr<Event> GpuDevice::create_event(Timing timing) {
  return std::make_unique<GpuEvent>(stream().handle, timing, waits_);
}

std::unique_ptr<Port> GpuDevice::open_port() { return port_of(*this, index_); }

std::unique_ptr<CopyStream> GpuDevice::open_copy_stream() {
  select(index_);
  return copy_stream_on(index_);
}

std::unique_ptr<Offload> GpuDevice::open_offload(const OffloadOptions& options) {
  return offload_for(*this, options);
}

std::unique_ptr<Batch> GpuDevice::create_batch(HeadShape shape, BatchLimits limits) {
  return std::make_unique<GpuBatch>(*this, shape, limits);
}

void GpuDevice::note_loaded(std::span<const HostMatrix> parts, int cols) {
  const bool in_halves = std::ranges::any_of(
      parts, [](const HostMatrix& part) { return part.precise || !is_quantised(part.type); });
  widest_input_ = std::max(widest_input_, in_halves ? 2 * cols : cols);
  if (unified_memory_) std::ranges::for_each(parts, release_pages);
}

std::unique_ptr<Matrix> GpuDevice::load_matrix(std::span<const HostMatrix> parts) {
  auto matrix = GpuMatrix::stacked(*this, stream(), parts);
  note_loaded(parts, parts.front().cols);
  return matrix;
}

std::unique_ptr<Matrix> GpuDevice::load_gated(const HostMatrix& gate, const HostMatrix& up,
                                              Activation activation) {
  auto matrix = GpuMatrix::gated(*this, stream(), gate, up, activation);
  note_loaded(std::array{gate, up}, gate.cols);
  if (matrix->kind() == GpuMatrix::Kind::kGateThenUp)
    widest_gate_then_up_ = std::max(widest_gate_then_up_, 2 * gate.rows);
  return matrix;
}

std::unique_ptr<Matrix> GpuDevice::load_diagonal(const HostMatrix& rows, int blocks) {
  auto matrix = GpuMatrix::diagonal(*this, stream(), rows, blocks);
  note_loaded({&rows, 1}, blocks * rows.cols);
  return matrix;
}

std::unique_ptr<Experts> GpuDevice::load_experts(std::span<const HostExpert> experts, int top_k,
                                                 Activation activation) {
  return gpu::load_experts(*this, experts, top_k, activation);
}

size_t GpuDevice::workspace_bytes(const WorkspaceQuery& query) const {
  return std::visit([](const auto& own) { return workspace_size(own); }, query);
}

void GpuDevice::reserve(int rows) {
  synchronize();
  graphs_.clear();  // Graphs hold the old addresses.
  scratch_ = allocate(std::max(kMinScratchBytes, ByteRows::bytes(rows, widest_input_)));
  stream_.scratch = scratch_.get();
  gate_then_up_ = allocate(sizeof(float) * rows * widest_gate_then_up_);
  reserve_moe(*this, rows);
}

PeakRates GpuDevice::measure_peak_rates() {
  const auto best_rate = [&](const std::function<double(Stream&)>& load) {
    GpuEvent start(stream().handle, Timing::kOn, waits_);
    GpuEvent end(stream().handle, Timing::kOn, waits_);
    double best = 0;
    for (int run = 0; load && run < 5; ++run) {
      start.record();
      const double work = load(stream());
      end.record();
      end.wait();
      best = std::max(best, work / end.seconds_since(start));
    }
    return best;
  };
  constexpr size_t kBytes = size_t{1} << 30;
  const Buffer memory = allocate(kBytes);
  zero(memory.get(), kBytes);
  const auto read = [&](Stream& on) {
    read_zeros(on, memory.get(), kBytes);
    return static_cast<double>(kBytes);
  };
  return {best_rate(read), best_rate(kernels_.load_f16), best_rate(kernels_.load_int8)};
}

void GpuDevice::set_phase(Phase phase) {
  stream_.phase = phase;
  if (hook_ != nullptr) hook_->begin_pass();
}

void GpuDevice::upload(void* to, const void* from, size_t bytes) {
  uploader_.upload(stream(), to, from, bytes);
}

void GpuDevice::download(void* to, const void* from, size_t bytes) {
  ++downloads_;
  check(GPU_API(MemcpyAsync)(to, from, bytes, GPU_API(MemcpyDeviceToHost), stream().handle),
        "copying from the device");
}

void GpuDevice::download_pinned(void* to, const void* from, size_t bytes) {
  if (!try_short_copy(stream(), to, from, bytes)) return download(to, from, bytes);
  ++downloads_;
}

void GpuDevice::copy(void* to, const void* from, size_t bytes) {
  if (try_short_copy(stream(), to, from, bytes)) return;
  check(GPU_API(MemcpyAsync)(to, from, bytes, GPU_API(MemcpyDeviceToDevice), stream().handle),
        "copying on the device");
}

void GpuDevice::zero(void* to, size_t bytes) {
  check(GPU_API(MemsetAsync)(to, 0, bytes, stream().handle), "clearing memory");
}

void GpuDevice::synchronize() {
  ++waits_;
  check(GPU_API(StreamSynchronize)(stream().handle), "running kernels");
}

void GpuDevice::replay(uint64_t key, const std::function<void()>& ops) {
  if (!graphs_.contains(key)) {
    Graph graph;
    graph.capture(stream(), ops);
    graphs_.emplace(key, std::move(graph));
  }
  graphs_.at(key).replay(*this);
}

void GpuDevice::graph_break(const std::function<void()>& work) {
  stream_.capturing != nullptr ? stream_.capturing->insert(work) : work();
}

void GpuDevice::run(const Op& op) {
  if (hook_ != nullptr && hook_->try_run(op)) return;
  std::visit([this](const auto& own) { execute(*this, own); }, op);
}

void GpuDevice::multiply(const Gemm& gemm) {
  const auto kernel = stream_.decodes() ? kernels_.gemm_decode : kernels_.gemm_prefill;
  for (std::span<const Segment> rest = gemm.segments; !rest.empty();) {
    const size_t count = std::min(rest.size(), kLaunchSegments);
    Gemm some = gemm;
    some.segments = rest.first(count);
    if (count < rest.size()) some.next = {};
    kernel(stream(), some);
    rest = rest.subspan(count);
  }
}

}  // namespace tessera::gpu
