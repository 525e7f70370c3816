#include "kernels/gpu/gpu_device.h"

#include <fmt/format.h>

#include <algorithm>
#include <numbers>
#include <stdexcept>
#include <utility>

#include "kernels/cpu/host.h"
#include "kernels/gpu/attention.h"
#include "kernels/gpu/backend.h"
#include "kernels/gpu/batch.h"
#include "kernels/gpu/block_selection.h"
#include "kernels/gpu/compressor.h"
#include "kernels/gpu/delta.h"
#include "kernels/gpu/expert_ops.h"
#include "kernels/gpu/port.h"
#include "kernels/gpu/rowwise.h"
#include "kernels/gpu/short_copy.h"
#include "kernels/gpu/streams.h"

namespace tessera::gpu {
namespace {

void select(int index) { check(GPU_API(SetDevice)(index), "selecting the device"); }

Owned<Stream> stream_on(int index) {
  select(index);
  return create_stream();
}

MemoryReport measure_memory() {
  MemoryReport memory;
  check(GPU_API(MemGetInfo)(&memory.free, &memory.total), "measuring memory");
  return memory;
}

const GpuMatrix& own(const Matrix& matrix) { return static_cast<const GpuMatrix&>(matrix); }
const BatchView& own(const Batch& batch) { return static_cast<const GpuBatch&>(batch).view(); }

Output plain_output(Tensor out, Write write) {
  return {write == Write::kAdd ? Output::Mode::kAdd : Output::Mode::kStore, out.data, out.cols};
}

Output gated_output(const Matrix& w, Operand out) {
  return {.mode = Output::Mode::kGated,
          .gated = HalfRows::of(out),
          .gain = own(w).gain(),
          .activation = own(w).activation()};
}

Rotation rotation_of(Slice qkv, const HeadTransform& transform, const KvLayer& cache) {
  if (is_quantised(cache) && transform.unrotated % 64 != 0)
    throw std::runtime_error("on a GPU, a q8_0 cache needs RoPE on a multiple of 64 columns");
  return {qkv, transform};
}

Attention attention_of(const Queue& queue, Operand queries, const AttentionOptions& options,
                       const Batch& batch, KvLayer cache, Operand out) {
  return {.batch = own(batch),
          .queries = HalfRows::of(queries),
          .cache = cache,
          .out = HalfRows::of(out),
          .options = options,
          .log2_scale = options.scale * std::numbers::log2e_v<float>,
          .key_tiles_loaded = queue.key_tiles_loaded};
}

}  // namespace

GpuDevice::GpuDevice(int index, const Card& card, const KernelSet& kernels, bool trace)
    : index_(index),
      info_{.name = fmt::format("{}:{}", backend_name(), index),
            .description = card.description,
            .kernels = kernels.name},
      stream_(stream_on(index)),
      uploader_(stream_.get(), waits_),
      streams_(stream_ops(*this)),
      compressor_(compressor_ops(*this)),
      delta_(delta_ops(*this)) {
  queue_.stream = stream_.get();
  queue_.multiprocessors = card.multiprocessors;
  queue_.shared_bytes = kernels.shared_bytes;
  queue_.overlap = kernels.overlap;
  use(kernels);
  experts_ = expert_ops(*this);
  blocks_ = block_ops(*this);
  info_.total_memory = measure_memory().total;
  if (card.shares_host_memory) unified_memory_ = measure_memory();
  if (trace) {
    key_tiles_loaded_ = allocate(sizeof(*queue_.key_tiles_loaded));
    queue_.kernels_run = &kernels_run_;
    queue_.key_tiles_loaded = static_cast<unsigned long long*>(key_tiles_loaded_.get());
    zero(queue_.key_tiles_loaded, sizeof(*queue_.key_tiles_loaded));
  }
  reserve(1);
}

void GpuDevice::use(const KernelSet& kernels) { kernels_ = kernels; }

void GpuDevice::make_invariant() {
  invariant_ = true;
  kernels_.few_tokens = 0;
  info_.kernels = kInvariantKernels;
}

Queue& GpuDevice::queue() {
  select(index_);
  return queue_;
}

size_t GpuDevice::free_memory() const {
  select(index_);
  if (!unified_memory_) return measure_memory().free;
  return allocatable(measure_memory(), *unified_memory_, cpu::Host().free_memory());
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

Buffer GpuDevice::allocate_host(size_t bytes) {
  select(index_);
  return allocate_pinned(std::max<size_t>(bytes, 1));
}

std::unique_ptr<Event> GpuDevice::create_event(Timing timing) {
  return std::make_unique<GpuEvent>(queue().stream, timing, waits_);
}

std::unique_ptr<Port> GpuDevice::open_port() { return port_of(*this, index_); }

std::unique_ptr<Batch> GpuDevice::create_batch(HeadShape shape, BatchLimits limits) {
  return std::make_unique<GpuBatch>(*this, invariant_ ? 0 : queue_.multiprocessors, shape, limits);
}

void GpuDevice::note_loaded(std::span<const HostMatrix> parts, int cols) {
  widest_input_ = std::max(widest_input_, cols);
  if (unified_memory_) std::ranges::for_each(parts, release_pages);
}

std::unique_ptr<Matrix> GpuDevice::load_matrix(std::span<const HostMatrix> parts) {
  auto matrix = GpuMatrix::stacked(*this, queue(), parts);
  note_loaded(parts, parts.front().cols);
  return matrix;
}

std::unique_ptr<Matrix> GpuDevice::load_gated(const HostMatrix& gate, const HostMatrix& up,
                                              Activation activation) {
  auto matrix = GpuMatrix::gated(*this, queue(), gate, up, activation);
  note_loaded(std::array{gate, up}, gate.cols);
  if (matrix->kind() == GpuMatrix::Kind::kGateThenUp)
    widest_gate_then_up_ = std::max(widest_gate_then_up_, 2 * gate.rows);
  return matrix;
}

std::unique_ptr<Matrix> GpuDevice::load_diagonal(const HostMatrix& rows, int blocks) {
  auto matrix = GpuMatrix::diagonal(*this, queue(), rows, blocks);
  widest_input_ = std::max(widest_input_, blocks * rows.cols);
  if (unified_memory_) release_pages(rows);
  return matrix;
}

void GpuDevice::reserve(int rows) {
  synchronize();
  recordings_.clear();  // They hold the old addresses.
  scratch_ = allocate(std::max(kLeastScratchBytes, ByteRows::bytes(rows, widest_input_)));
  queue_.scratch = scratch_.get();
  gate_then_up_ = allocate(sizeof(float) * rows * widest_gate_then_up_);
  experts_->reserve(rows);
}

Ceilings GpuDevice::measure_ceilings() {
  const auto best_rate = [&](const std::function<double(Queue&)>& load) {
    GpuEvent start(queue().stream, Timing::kOn, waits_);
    GpuEvent end(queue().stream, Timing::kOn, waits_);
    double best = 0;
    for (int run = 0; load && run < 5; ++run) {
      start.record();
      const double work = load(queue());
      end.record();
      end.wait();
      best = std::max(best, work / end.seconds_since(start));
    }
    return best;
  };
  constexpr size_t kBytes = size_t{1} << 30;
  const Buffer memory = allocate(kBytes);
  zero(memory.get(), kBytes);
  const auto read = [&](Queue& on) {
    read_zeros(on, memory.get(), kBytes);
    return static_cast<double>(kBytes);
  };
  return {best_rate(read), best_rate(kernels_.load_f16), best_rate(kernels_.load_int8)};
}

void GpuDevice::upload(void* to, const void* from, size_t bytes) {
  uploader_.upload(queue(), to, from, bytes);
}

void GpuDevice::download(void* to, const void* from, size_t bytes) {
  ++downloads_;
  check(GPU_API(MemcpyAsync)(to, from, bytes, GPU_API(MemcpyDeviceToHost), queue().stream),
        "copying from the device");
}

void GpuDevice::download_pinned(void* to, const void* from, size_t bytes) {
  if (!try_short_copy(queue(), to, from, bytes)) return download(to, from, bytes);
  ++downloads_;
}

void GpuDevice::copy(void* to, const void* from, size_t bytes) {
  if (try_short_copy(queue(), to, from, bytes)) return;
  check(GPU_API(MemcpyAsync)(to, from, bytes, GPU_API(MemcpyDeviceToDevice), queue().stream),
        "copying on the device");
}

void GpuDevice::zero(void* to, size_t bytes) {
  check(GPU_API(MemsetAsync)(to, 0, bytes, queue().stream), "clearing memory");
}

void GpuDevice::synchronize() {
  ++waits_;
  check(GPU_API(StreamSynchronize)(queue().stream), "running kernels");
}

void GpuDevice::replay(uint64_t key, const std::function<void()>& ops) {
  if (!recordings_.contains(key)) {
    Recording recording;
    recording.record(queue(), ops);
    recordings_.emplace(key, std::move(recording));
  }
  recordings_.at(key).play(*this);
}

void GpuDevice::unrecorded(const std::function<void()>& work) {
  queue_.recording != nullptr ? queue_.recording->insert(work) : work();
}

void GpuDevice::embed(const Matrix& table, const Token* tokens, const Token* chosen, float scale,
                      Tensor out) {
  for (const Segment& segment : own(table).segments())
    gpu::embed(queue(), segment, tokens, chosen, scale, out);
}

void GpuDevice::gather_rows(Tensor x, const int32_t* rows, Tensor out) {
  gpu::gather_rows(queue(), x, rows, out);
}

void GpuDevice::rms_norm(Tensor x, Norm norm, Operand out) { normalise({x, norm, out}); }

void GpuDevice::add_normed(const Residual& sum, Tensor out) { gpu::add_normed(queue(), sum, out); }

void GpuDevice::activate(Tensor gate, Slice up, Activation activation, Operand out) {
  gpu::activate(queue(), gate, up, activation, HalfRows::of(out));
}

void GpuDevice::gate(Operand x, Slice gates) { gpu::gate(queue(), HalfRows::of(x), gates); }

void GpuDevice::soft_cap(Tensor x, float cap) { gpu::soft_cap(queue(), x, cap); }

void GpuDevice::normalise(const Normed& x) { gpu::normalise(queue(), x, HalfRows::of(x.room)); }

void GpuDevice::to_operand(Tensor x, Operand out) { normalise({x, {}, out}); }

void GpuDevice::from_operand(Operand x, Tensor out) { widen(queue(), HalfRows::of(x), out); }

void GpuDevice::multiply(const Product& product) {
  const auto kernel =
      product.x.rows <= kernels_.few_tokens ? kernels_.linear_few : kernels_.linear_many;
  for (std::span<const Segment> rest = product.segments; !rest.empty();) {
    const size_t count = std::min(rest.size(), kLaunchSegments);
    Product some = product;
    some.segments = rest.first(count);
    kernel(queue(), some);
    rest = rest.subspan(count);
  }
}

void GpuDevice::linear(Operand x, const Matrix& w, Tensor out, Write write) {
  multiply({HalfRows::of(x), own(w).segments(), plain_output(out, write)});
}

void GpuDevice::normed_linear(const Normed& x, const Matrix& w, Tensor out) {
  if (own(w).kind() == GpuMatrix::Kind::kDiagonal) return Device::normed_linear(x, w, out);
  multiply({HalfRows::of(x.room), own(w).segments(), plain_output(out, Write::kStore), x});
}

void GpuDevice::normed_gated_linear(const Normed& x, const Matrix& w, Operand out) {
  if (own(w).kind() != GpuMatrix::Kind::kInterleaved) return Device::normed_gated_linear(x, w, out);
  multiply({HalfRows::of(x.room), own(w).segments(), gated_output(w, out), x});
}

void GpuDevice::gated_linear(Operand x, const Matrix& w, Operand out) {
  const Output gated = gated_output(w, out);
  if (own(w).kind() == GpuMatrix::Kind::kInterleaved) {
    multiply({HalfRows::of(x), own(w).segments(), gated});
  } else {
    const Tensor both{static_cast<float*>(gate_then_up_.get()), x.rows, 2 * w.rows()};
    linear(x, w, both, Write::kStore);
    finish_gate_then_up(queue(), HalfRows::of(x), both, gated);
  }
}

void GpuDevice::rotate_and_cache(Slice qkv, const HeadTransform& transform, const Batch& batch,
                                 KvLayer cache, Operand queries) {
  gpu::rotate_and_cache(queue(), rotation_of(qkv, transform, cache), own(batch), cache,
                        HalfRows::of(queries));
}

void GpuDevice::attention(Operand queries, const AttentionOptions& options, const Batch& batch,
                          KvLayer cache, Operand out) {
  attend(queue(), kernels_, attention_of(queue_, queries, options, batch, cache, out));
}

void GpuDevice::rotate_and_attend(Slice qkv, const HeadTransform& transform,
                                  const AttentionOptions& options, const Batch& batch,
                                  KvLayer cache, Operand queries, Operand out) {
  constexpr int kMostRows = 8;  // Every split repeats the rotation, which many cannot hide.
  Attention a = attention_of(queue_, queries, options, batch, cache, out);
  if (qkv.rows > kMostRows || a.batch.longest_span > 1 || a.selects() || invariant_ ||
      kernels_.attend_splits == attend_splits_scalar)
    return Device::rotate_and_attend(qkv, transform, options, batch, cache, queries, out);
  a.rotation = rotation_of(qkv, transform, cache);
  queue_.note("rotate/fused");
  attend(queue(), kernels_, a);
}

void GpuDevice::sample(Tensor logits, const SampleRow* rows, SampleResult* results) {
  gpu::sample(queue(), logits, rows, results);
}

}  // namespace tessera::gpu
