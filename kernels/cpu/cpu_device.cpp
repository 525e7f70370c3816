// The CPU as a Device. Its queue is always empty: an op has finished when its call returns.
#include "kernels/cpu/cpu_device.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "kernels/cpu/block_selection.h"
#include "kernels/cpu/compressor.h"
#include "kernels/cpu/delta.h"
#include "kernels/cpu/experts.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/rotary.h"
#include "kernels/cpu/sampler.h"
#include "kernels/cpu/streams.h"
#include "kernels/port.h"

namespace tessera::cpu {
namespace {

Tensor dense(Operand x) { return {static_cast<float*>(x.data), x.rows, x.cols}; }

const CpuMatrix& own(const Matrix& matrix) { return static_cast<const CpuMatrix&>(matrix); }
const CpuBatch& own(const Batch& batch) { return static_cast<const CpuBatch&>(batch); }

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

// The CPU works within its calls, so its thread does the waiting.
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

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const DeviceOptions& options)
      : context_(options.threads > 0 ? options.threads : Host().cores(), options.trace),
        kernels_(options.kernels == "scalar" ? scalar_kernels(context_) : simd_kernels(context_)) {
    const int threads = context_.pool.threads();
    info_ = {.name = "cpu",
             .description = fmt::format("{} ({}, {} thread{})", Host().processor(),
                                        kernels_->instructions(), threads, threads == 1 ? "" : "s"),
             .kernels = options.kernels,
             .total_memory = Host().total_memory()};
    compressor_ = compressor_ops(context_, *kernels_, options.kernels != "scalar");
    delta_ = delta_ops(context_, *kernels_, options.kernels != "scalar");
    blocks_ = block_ops(context_, *kernels_, *compressor_);
  }

  const DeviceInfo& info() const override { return info_; }
  size_t free_memory() const override { return Host().free_memory(); }
  Trace take_trace() override {
    return {std::exchange(context_.kernels, {}), context_.key_tiles_loaded.exchange(0),
            std::exchange(downloads_, 0), std::exchange(waits_, 0)};
  }

  Buffer allocate(size_t bytes) override { return allocate_lazily(bytes); }
  Buffer allocate_host(size_t bytes) override { return allocate_lazily(bytes); }
  std::unique_ptr<Event> create_event(Timing /*timing*/) override {
    return std::make_unique<ClockEvent>(waits_);
  }
  std::unique_ptr<Port> open_port() override { return std::make_unique<CpuPort>(*this); }

  std::unique_ptr<Batch> create_batch(HeadShape shape, BatchLimits limits) override {
    if (std::min({shape.heads, shape.kv_heads, shape.size}) <= 0 ||
        shape.heads % shape.kv_heads != 0 || shape.size % 2 != 0)
      throw std::runtime_error(
          fmt::format("cpu has no attention for {} heads of size {} on {} KV heads", shape.heads,
                      shape.size, shape.kv_heads));
    return std::make_unique<CpuBatch>(shape, limits);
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

  void reserve(int rows) override {
    kernels_->reserve(rows);
    experts_->reserve(rows);
  }
  size_t operand_bytes(int rows, int cols) const override { return sizeof(float) * rows * cols; }

  // A byte of each cache line, from a few runs at once, keeps as many reads in flight as can be.
  Ceilings measure_ceilings() override {
    constexpr size_t kLineBytes = 64;
    constexpr size_t kRunBytes = size_t{256} << 10;
    constexpr size_t kTaskBytes = 4 * kRunBytes;
    constexpr int kTasks = 512;
    const Buffer memory = allocate(kTasks * kTaskBytes);
    const auto start_of = [&](int task) {
      return static_cast<char*>(memory.get()) + task * kTaskBytes;
    };
    context_.pool.run(
        kTasks, [&](int task, int /*thread*/) { std::memset(start_of(task), 1, kTaskBytes); });
    double least = INFINITY;
    for (int pass = 0; pass < 5; ++pass) {
      ClockEvent start(waits_);
      ClockEvent end(waits_);
      start.record();
      context_.pool.run(kTasks, [&](int task, int /*thread*/) {
        const volatile char* bytes = start_of(task);
        for (size_t line = 0; line < kRunBytes; line += kLineBytes)
          for (size_t run = 0; run < kTaskBytes; run += kRunBytes)
            static_cast<void>(bytes[run + line]);
      });
      end.record();
      least = std::min(least, end.seconds_since(start));
    }
    return {.bytes_per_second = kTasks * kTaskBytes / least};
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

  ExpertOps& experts() override { return *experts_; }
  StreamOps& streams() override { return *streams_; }
  CompressorOps& compressor() override { return *compressor_; }
  DeltaOps& delta() override { return *delta_; }
  BlockOps& blocks() override { return *blocks_; }

  void embed(const Matrix& table, const Token* tokens, const Token* chosen, float scale,
             Tensor out) override {
    for_rows(out, [&](int row, int /*thread*/) {
      own(table).read_row(tokens[row] < 0 ? chosen[~tokens[row]] : tokens[row], row_of(out, row));
      for (float& value : std::span(row_of(out, row), out.cols)) value *= scale;
    });
  }

  void gather_rows(Tensor x, const int32_t* rows, Tensor out) override {
    for_rows(out, [&](int row, int /*thread*/) {
      std::copy_n(row_of(x, rows[row]), x.cols, row_of(out, row));
    });
  }

  void rms_norm(Tensor x, Norm norm, Operand out) override {
    for_rows(x, [&](int row, int /*thread*/) {
      kernels_->normalise({row_of(x, row), row_of(x, row + 1)}, norm, row_of(dense(out), row));
    });
  }

  void add_normed(const Residual& sum, Tensor out) override {
    for_rows(out, [&](int row, int /*thread*/) {
      const float* stream = row_of(sum.stream, row);
      float* result = row_of(out, row);
      kernels_->normalise({row_of(sum.branch, row), row_of(sum.branch, row + 1)}, sum.norm, result);
      std::transform(stream, stream + out.cols, result, result,
                     [scale = sum.scale](float a, float b) { return scale * (a + b); });
    });
  }

  void activate(Tensor gate, Slice up, Activation activation, Operand out) override {
    for_rows(gate, [&](int row, int /*thread*/) {
      std::transform(row_of(gate, row), row_of(gate, row + 1), up.row(row), row_of(dense(out), row),
                     [activation](float g, float u) { return activated(activation, g, u); });
    });
  }

  void gate(Operand x, Slice gates) override {
    for_rows(dense(x), [&](int row, int /*thread*/) {
      for (int col = 0; col < x.cols; ++col)
        row_of(dense(x), row)[col] /= 1 + std::exp(-gates.row(row)[gates.cols == 1 ? 0 : col]);
    });
  }

  void soft_cap(Tensor x, float cap) override {
    for_rows(x, [&](int row, int /*thread*/) {
      kernels_->soft_cap({row_of(x, row), row_of(x, row + 1)}, cap);
    });
  }

  void to_operand(Tensor x, Operand out) override {
    upload(out.data, x.data, operand_bytes(x.rows, x.cols));
  }
  void from_operand(Operand x, Tensor out) override {
    upload(out.data, x.data, operand_bytes(x.rows, x.cols));
  }

  void linear(Operand x, const Matrix& w, Tensor out, Write write) override {
    kernels_->linear(dense(x), own(w), out,
                     write == Write::kAdd ? Epilogue::kAdd : Epilogue::kStore);
  }

  void gated_linear(Operand x, const Matrix& w, Operand out) override {
    kernels_->linear(dense(x), own(w), dense(out), Epilogue::kGate);
  }

  void rotate_and_cache(Slice qkv, const HeadTransform& transform, const Batch& batch,
                        KvLayer cache, Operand queries) override {
    const RotaryArgs args{qkv, transform, own(batch), cache, dense(queries)};
    scratch_.reserve(context_.pool.threads(), size_t{2} * args.batch.shape().size);
    for_rows(args.queries, [&](int row, int thread) {
      rotate_and_cache_row(*kernels_, args, row, scratch_.of(thread));
    });
  }

  void attention(Operand queries, const AttentionOptions& options, const Batch& batch,
                 KvLayer cache, Operand out) override {
    kernels_->attention({dense(queries), options, own(batch), cache, dense(out)});
    if (options.turns == nullptr) return;
    for_rows(dense(out), [&](int row, int /*thread*/) {
      turn_back(options.turns + static_cast<size_t>(row) * kTurnedColumns, own(batch).shape().size,
                {row_of(dense(out), row), row_of(dense(out), row + 1)});
    });
  }

  void sample(Tensor logits, const SampleRow* rows, SampleResult* results) override {
    scratch_.reserve(context_.pool.threads(), size_t{2} * logits.cols);
    for_rows(logits, [&](int row, int thread) {
      results[row] = sample_row(*kernels_, {row_of(logits, row), row_of(logits, row + 1)},
                                rows[row], scratch_.of(thread));
    });
  }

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

  // Calls body(row, thread), in runs of rows that are long enough to repay a fork.
  template <class Body>
  void for_rows(Tensor x, const Body& body) {
    constexpr int kRunFloats = 16384;
    const int run = ceil_div(kRunFloats, x.cols);
    context_.pool.run(ceil_div(x.rows, run), [&](int task, int thread) {
      for (int row = task * run; row < std::min(x.rows, (task + 1) * run); ++row) body(row, thread);
    });
  }

  int64_t downloads_ = 0;
  int64_t waits_ = 0;
  Context context_;
  std::unique_ptr<KernelSet> kernels_;
  Scratch scratch_;
  DeviceInfo info_;
  std::shared_ptr<ExpertOps> experts_ = expert_ops(*this, context_);
  std::shared_ptr<StreamOps> streams_ = stream_ops(context_, *kernels_);
  std::shared_ptr<CompressorOps> compressor_;
  std::shared_ptr<DeltaOps> delta_;
  std::shared_ptr<BlockOps> blocks_;
};

}  // namespace

std::vector<std::string> kernel_sets() { return {"simd", "scalar"}; }

std::unique_ptr<Device> open_device(const DeviceOptions& options) {
  return std::make_unique<CpuDevice>(options);
}

}  // namespace tessera::cpu
