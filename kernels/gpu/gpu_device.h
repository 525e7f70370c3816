// A Device on a GPU of either vendor: it owns the memory and the queue, and picks each op's kernel.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>

#include "kernels/device.h"
#include "kernels/gpu/kernel_set.h"
#include "kernels/gpu/recording.h"
#include "kernels/gpu/transfers.h"
#include "kernels/gpu/unified_memory.h"

namespace tessera::gpu {

class GpuDevice final : public Device {
 public:
  GpuDevice(int index, const Card& card, const KernelSet& kernels, bool trace);

  // For the check at start-up, which tries kernels and keeps those that pass.
  void use(const KernelSet& kernels);
  void report(std::string line) { info_.self_check.push_back(std::move(line)); }

  // From now on, a few tokens go through the kernels for many.
  void make_invariant();
  bool is_invariant() const { return invariant_; }

  // For the groups of ops, and the port.
  Queue& queue();  // Makes this the calling thread's device first.
  const KernelSet& kernels() const { return kernels_; }
  void multiply(const Product& product);
  void download_pinned(void* to, const void* from, size_t bytes);
  // After `parts` were loaded for products that quantise up to `cols` values for each token.
  void note_loaded(std::span<const HostMatrix> parts, int cols);

  const DeviceInfo& info() const override { return info_; }
  size_t free_memory() const override;
  Trace take_trace() override;

  Buffer allocate(size_t bytes) override;
  Buffer allocate_host(size_t bytes) override;
  std::unique_ptr<Event> create_event(Timing timing) override;
  std::unique_ptr<Port> open_port() override;
  std::unique_ptr<Batch> create_batch(HeadShape shape, BatchLimits limits) override;
  std::unique_ptr<Matrix> load_matrix(std::span<const HostMatrix> parts) override;
  std::unique_ptr<Matrix> load_gated(const HostMatrix& gate, const HostMatrix& up,
                                     Activation activation) override;
  std::unique_ptr<Matrix> load_diagonal(const HostMatrix& rows, int blocks) override;
  void reserve(int rows) override;
  size_t operand_bytes(int rows, int cols) const override { return HalfRows::bytes(rows, cols); }

  Ceilings measure_ceilings() override;

  void upload(void* to, const void* from, size_t bytes) override;
  void download(void* to, const void* from, size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void zero(void* to, size_t bytes) override;
  void synchronize() override;
  void replay(uint64_t key, const std::function<void()>& ops) override;
  void unrecorded(const std::function<void()>& work) override;

  ExpertOps& experts() override { return *experts_; }
  StreamOps& streams() override { return *streams_; }
  CompressorOps& compressor() override { return *compressor_; }
  DeltaOps& delta() override { return *delta_; }
  BlockOps& blocks() override { return *blocks_; }

  void embed(const Matrix& table, const Token* tokens, const Token* chosen, float scale,
             Tensor out) override;
  void gather_rows(Tensor x, const int32_t* rows, Tensor out) override;
  void rms_norm(Tensor x, Norm norm, Operand out) override;
  void add_normed(const Residual& sum, Tensor out) override;
  void activate(Tensor gate, Slice up, Activation activation, Operand out) override;
  void gate(Operand x, Slice gates) override;
  void soft_cap(Tensor x, float cap) override;
  void normalise(const Normed& x) override;
  void to_operand(Tensor x, Operand out) override;
  void from_operand(Operand x, Tensor out) override;
  void linear(Operand x, const Matrix& w, Tensor out, Write write) override;
  void gated_linear(Operand x, const Matrix& w, Operand out) override;
  void normed_linear(const Normed& x, const Matrix& w, Tensor out) override;
  void normed_gated_linear(const Normed& x, const Matrix& w, Operand out) override;
  void rotate_and_cache(Slice qkv, const HeadTransform& transform, const Batch& batch,
                        KvLayer cache, Operand queries) override;
  void attention(Operand queries, const AttentionOptions& options, const Batch& batch,
                 KvLayer cache, Operand out) override;
  void rotate_and_attend(Slice qkv, const HeadTransform& transform, const AttentionOptions& options,
                         const Batch& batch, KvLayer cache, Operand queries, Operand out) override;
  void sample(Tensor logits, const SampleRow* rows, SampleResult* results) override;

 private:
  int index_;
  DeviceInfo info_;
  std::optional<MemoryReport> unified_memory_;  // At the start, if the card shares the host's.
  KernelSet kernels_;
  bool invariant_ = false;
  Owned<Stream> stream_;
  Queue queue_;
  std::atomic<int64_t> waits_ = 0;
  Uploader uploader_;
  std::unordered_map<uint64_t, Recording> recordings_;

  int widest_input_ = 0;
  int widest_gate_then_up_ = 0;
  Buffer scratch_, gate_then_up_;

  std::set<std::string> kernels_run_;
  Buffer key_tiles_loaded_;
  int64_t downloads_ = 0;

  std::shared_ptr<ExpertOps> experts_;
  std::shared_ptr<StreamOps> streams_;
  std::shared_ptr<CompressorOps> compressor_;
  std::shared_ptr<DeltaOps> delta_;
  std::shared_ptr<BlockOps> blocks_;
};

}  // namespace tessera::gpu
