#include "kernels/timed_device.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "kernels/port.h"

namespace tessera {
namespace {

std::string with_shape(std::string_view op, const Matrix& w) {
  return fmt::format("{} {}x{}", op, w.rows(), w.cols());
}

class Timer final : public TimedDevice {
 public:
  explicit Timer(std::unique_ptr<Device> device) : device_(std::move(device)) {}

  std::vector<OpTime> take_times() override {
    device_->synchronize();
    while (!running_.empty()) idle_.push_back(retire_oldest());
    std::vector<OpTime> times;
    for (auto& [op, time] : std::exchange(totals_, {})) times.push_back(std::move(time));
    std::ranges::sort(times, std::greater{}, &OpTime::seconds);
    return times;
  }

  const DeviceInfo& info() const override { return device_->info(); }
  size_t free_memory() const override { return device_->free_memory(); }
  Trace take_trace() override { return device_->take_trace(); }

  Buffer allocate(size_t bytes) override { return device_->allocate(bytes); }
  Buffer allocate_host(size_t bytes) override { return device_->allocate_host(bytes); }
  std::unique_ptr<Event> create_event(Timing timing) override {
    return device_->create_event(timing);
  }
  std::unique_ptr<Port> open_port() override { return device_->open_port(); }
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
  void reserve(int rows) override { device_->reserve(rows); }
  size_t operand_bytes(int rows, int cols) const override {
    return device_->operand_bytes(rows, cols);
  }
  Ceilings measure_ceilings() override { return device_->measure_ceilings(); }

  void upload(void* to, const void* from, size_t bytes) override {
    timed("upload", [&] { device_->upload(to, from, bytes); });
  }
  void download(void* to, const void* from, size_t bytes) override {
    timed("download", [&] { device_->download(to, from, bytes); });
  }
  void copy(void* to, const void* from, size_t bytes) override {
    timed("copy", [&] { device_->copy(to, from, bytes); });
  }
  void zero(void* to, size_t bytes) override {
    timed("zero", [&] { device_->zero(to, bytes); });
  }
  void synchronize() override { device_->synchronize(); }
  void replay(uint64_t /*key*/, const std::function<void()>& ops) override { ops(); }

  void named(const char* name, const std::function<void()>& ops) override { timed(name, ops); }

  ExpertOps& experts() override { return device_->experts(); }
  StreamOps& streams() override { return device_->streams(); }
  CompressorOps& compressor() override { return device_->compressor(); }
  DeltaOps& delta() override { return device_->delta(); }
  BlockOps& blocks() override { return device_->blocks(); }

  void embed(const Matrix& table, const Token* tokens, const Token* chosen, float scale,
             Tensor out) override {
    timed("embed", [&] { device_->embed(table, tokens, chosen, scale, out); });
  }
  void gather_rows(Tensor x, const int32_t* rows, Tensor out) override {
    timed("gather_rows", [&] { device_->gather_rows(x, rows, out); });
  }
  void rms_norm(Tensor x, Norm norm, Operand out) override {
    timed("rms_norm", [&] { device_->rms_norm(x, norm, out); });
  }
  void add_normed(const Residual& sum, Tensor out) override {
    timed("add_normed", [&] { device_->add_normed(sum, out); });
  }
  void activate(Tensor gate, Slice up, Activation activation, Operand out) override {
    timed("activate", [&] { device_->activate(gate, up, activation, out); });
  }
  void gate(Operand x, Slice gates) override {
    timed("gate", [&] { device_->gate(x, gates); });
  }
  void soft_cap(Tensor x, float cap) override {
    timed("soft_cap", [&] { device_->soft_cap(x, cap); });
  }
  void normalise(const Normed& x) override {
    timed("rms_norm", [&] { device_->normalise(x); });
  }
  void to_operand(Tensor x, Operand out) override {
    timed("to_operand", [&] { device_->to_operand(x, out); });
  }
  void from_operand(Operand x, Tensor out) override {
    timed("from_operand", [&] { device_->from_operand(x, out); });
  }
  void linear(Operand x, const Matrix& w, Tensor out, Write write) override {
    timed(with_shape("linear", w), [&] { device_->linear(x, w, out, write); });
  }
  void gated_linear(Operand x, const Matrix& w, Operand out) override {
    timed(with_shape("gated_linear", w), [&] { device_->gated_linear(x, w, out); });
  }
  void normed_linear(const Normed& x, const Matrix& w, Tensor out) override {
    timed(with_shape("norm, linear", w), [&] { device_->normed_linear(x, w, out); });
  }
  void normed_gated_linear(const Normed& x, const Matrix& w, Operand out) override {
    timed(with_shape("norm, gated", w), [&] { device_->normed_gated_linear(x, w, out); });
  }
  void rotate_and_cache(Slice qkv, const HeadTransform& transform, const Batch& batch,
                        KvLayer cache, Operand queries) override {
    timed("rotate_and_cache",
          [&] { device_->rotate_and_cache(qkv, transform, batch, cache, queries); });
  }
  void attention(Operand queries, const AttentionOptions& options, const Batch& batch,
                 KvLayer cache, Operand out) override {
    timed("attention", [&] { device_->attention(queries, options, batch, cache, out); });
  }
  void rotate_and_attend(Slice qkv, const HeadTransform& transform, const AttentionOptions& options,
                         const Batch& batch, KvLayer cache, Operand queries, Operand out) override {
    timed("rotate, attention",
          [&] { device_->rotate_and_attend(qkv, transform, options, batch, cache, queries, out); });
  }
  void sample(Tensor logits, const SampleRow* rows, SampleResult* results) override {
    timed("sample", [&] { device_->sample(logits, rows, results); });
  }

 private:
  struct Bracket {
    std::unique_ptr<Event> before, after;
    std::string op;
  };

  template <class Enqueue>
  void timed(std::string op, const Enqueue& enqueue) {
    Bracket bracket = free_bracket();
    bracket.op = std::move(op);
    bracket.before->record();
    enqueue();
    bracket.after->record();
    running_.push_back(std::move(bracket));
  }

  Bracket free_bracket() {
    if (!idle_.empty()) {
      Bracket bracket = std::move(idle_.back());
      idle_.pop_back();
      return bracket;
    }
    if (!running_.empty() && running_.front().after->done()) return retire_oldest();
    return {device_->create_event(Timing::kOn), device_->create_event(Timing::kOn)};
  }

  Bracket retire_oldest() {
    Bracket bracket = std::move(running_.front());
    running_.pop_front();
    OpTime& total = totals_[bracket.op];
    total.op = bracket.op;
    total.calls += 1;
    total.seconds += bracket.after->seconds_since(*bracket.before);
    return bracket;
  }

  std::unique_ptr<Device> device_;
  std::deque<Bracket> running_;
  std::vector<Bracket> idle_;
  std::map<std::string, OpTime> totals_;
};

}  // namespace

std::unique_ptr<TimedDevice> time_ops(std::unique_ptr<Device> device) {
  return std::make_unique<Timer>(std::move(device));
}

}  // namespace tessera
