// Owns a GPU's offloaded weights and the memory that they share, and chooses how each op gets them.
#include "kernels/offload/gpu/gpu_offload.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <stdexcept>
#include <utility>
#include <vector>

#include "kernels/device/host.h"
#include "kernels/moe/expert_subset.h"
#include "kernels/offload/gpu/cpu_worker.h"
#include "kernels/offload/gpu/measure.h"
#include "kernels/offload/gpu/offloaded_experts.h"
#include "kernels/offload/gpu/offloaded_matrix.h"

namespace tessera::gpu {
namespace {

constexpr int kMaxSharedPrefillRows = 256;  // Each takes pinned memory in the mailbox.
// The CPU's threads outwait the GPU's part of a layer, since waking them takes as long as theirs.
constexpr std::chrono::microseconds kSpin{3000};

// What the ops are given in place of an offloaded weight.
template <class Base, class Weight>
struct Handle final : Base {
  template <class... Shape>
  Handle(Weight& offloaded, int number, Shape... shape)
      : Base(shape...), weight(offloaded), index(number) {}

  size_t bytes() const override { return weight.packed_bytes(); }

  Weight& weight;
  int index;
};
using MatrixHandle = Handle<Matrix, OffloadedMatrix>;
using ExpertsHandle = Handle<Experts, OffloadedExperts>;

std::unique_ptr<Device> open_cpu(int threads) {
  // One core is left to the thread that launches the GPU's work.
  return cpu::open_device(
      {.kernels = "simd", .threads = threads > 0 ? threads : std::max(cpu::Host().cores() - 1, 1)});
}

class GpuOffload final : public Offload, OpHook {
 public:
  GpuOffload(GpuDevice& device, const OffloadOptions& options)
      : device_(device), options_(options), cpu_(open_cpu(options.threads)) {}
  GpuOffload(const GpuOffload&) = delete;
  GpuOffload& operator=(const GpuOffload&) = delete;

  ~GpuOffload() override {
    device_.set_hook(nullptr);
    static_cast<void>(GPU_API(StreamSynchronize)(stream_));  // Its kernels may await the worker.
  }

  std::unique_ptr<Matrix> load_matrix(std::span<const HostMatrix> parts) override {
    return add_matrix(parts, device_.load_matrix(parts), false);
  }

  std::unique_ptr<Matrix> load_gated(const HostMatrix& gate, const HostMatrix& up,
                                     Activation activation) override {
    return add_matrix(std::array{gate, up}, device_.load_gated(gate, up, activation), true);
  }

  std::unique_ptr<Matrix> load_diagonal(const HostMatrix& /*rows*/, int /*blocks*/) override {
    throw std::logic_error("a block-diagonal matrix cannot be offloaded");
  }

  std::unique_ptr<Experts> load_experts(std::span<const HostExpert> experts, int top_k,
                                        Activation activation) override {
    if (!std::ranges::all_of(experts, is_held))
      throw std::logic_error("only a whole layer of experts can be offloaded");
    const std::unique_ptr<Experts> loaded = device_.load_experts(experts, top_k, activation);
    OffloadedExperts& layer = *layers_.emplace_back(
        std::make_unique<OffloadedExperts>(cpu(), experts, static_cast<GpuExperts&>(*loaded)));
    return std::make_unique<ExpertsHandle>(layer, add(layer), layer.shape());
  }

  std::unique_ptr<Matrix> load_embedding(std::span<const HostMatrix> parts) override {
    std::unique_ptr<Matrix> table = device_.load_matrix(parts);
    auto* pinned =
        static_cast<uint8_t*>(memory_.emplace_back(device_.allocate_host(table->bytes())).get());
    uint8_t* next = pinned;
    for (const Segment& segment : own(*table).segments())
      device_.download(std::exchange(next, next + segment.bytes()), segment.data, segment.bytes());
    device_.synchronize();
    static_cast<GpuMatrix&>(*table).relocate(pinned);
    embedding_bytes_ += table->bytes();
    return table;
  }

  void reserve(int decode_rows, size_t vram) override {
    if (weights_.empty()) return;
    for (const auto& matrix : matrices_) matrix->use_tiles(tiles());
    for (const auto& layer : layers_) layer->use_tiles(tiles());
    const size_t staging = largest_staging();
    streamer_ = std::make_unique<Streamer>(device_, staging);
    const int rows = std::max({decode_rows, kMaxSharedPrefillRows, kMeasuredRows});
    cpu_->reserve(rows);
    cpu().context().pool.set_spin(kSpin);
    worker_ = std::make_unique<CpuWorker>(device_, weights_, rows);
    start_caches(rows, vram - std::min(vram, staging));
    choose_shares();
    device_.set_hook(this);
  }

  std::string describe() const override {
    size_t bytes = embedding_bytes_;
    for (const HostWeight* weight : weights_) bytes += weight->packed_bytes();
    std::string line = fmt::format("{}% pinned", 100 * (embedding_bytes_ + pinned_bytes_) / bytes);
    if (weights_.empty()) return line;
    int slots = 0, experts = 0;
    for (const auto& layer : layers_) slots += layer->slots(), experts += layer->shape().count;
    if (experts > 0) line += fmt::format("; the card caches {} of {} experts", slots, experts);
    return line + fmt::format(
                      "; link {:.0f} GB/s, CPU {:.0f} GB/s on {}; streamed for {} prompt "
                      "tokens or more",
                      rates_.link / 1e9, rates_.cpu_read / 1e9, cpu_->info().description,
                      min_streamed_rows_);
  }

  ExpertCacheCounts counts() const override {
    if (host_counts_ == nullptr) return {};
    return {std::atomic_ref(host_counts_->hits).load(),
            std::atomic_ref(host_counts_->misses).load()};
  }

 private:
  cpu::CpuDevice& cpu() { return static_cast<cpu::CpuDevice&>(*cpu_); }
  uint8_t* tiles() const { return static_cast<uint8_t*>(tiles_.get()); }

  template <class T>
  T* allocate(size_t count) {
    return static_cast<T*>(memory_.emplace_back(device_.allocate(sizeof(T) * count)).get());
  }

  int add(HostWeight& weight) {
    if (pinned_bytes_ + weight.packed_bytes() <= options_.max_pinned) weight.try_to_pin();
    if (weight.is_pinned()) pinned_bytes_ += weight.packed_bytes();
    if (weight.tile_bytes() > tile_bytes_) {
      tiles_.reset();
      tiles_ = device_.allocate(tile_bytes_ = weight.tile_bytes());
    }
    weights_.push_back(&weight);
    return static_cast<int>(weights_.size()) - 1;
  }

  std::unique_ptr<Matrix> add_matrix(std::span<const HostMatrix> parts,
                                     std::unique_ptr<Matrix> loaded, bool gated) {
    const int rows = loaded->rows(), cols = loaded->cols();
    OffloadedMatrix& matrix = *matrices_.emplace_back(
        std::make_unique<OffloadedMatrix>(cpu(), parts, std::move(loaded), gated));
    auto handle = std::make_unique<MatrixHandle>(matrix, add(matrix), rows, cols);
    matrix.use_tiles(tiles());
    return handle;
  }

  // A buffer must also hold one expert.
  size_t largest_staging() const {
    size_t matrix = 0, experts = 0;
    for (const auto& own : matrices_) matrix = std::max(matrix, own->packed_bytes());
    for (const auto& own : layers_) {
      matrix = std::max(matrix, own->packed_bytes() / own->shape().count);
      experts = std::max(experts, own->packed_bytes());
    }
    return staging_bytes(matrix, experts);
  }

  // The layers take a slot each in turn, while `vram` lasts.
  void start_caches(int rows, size_t vram) {
    if (layers_.empty()) return;
    std::vector<int> slots(layers_.size());
    size_t bytes = 0;
    for (int round = 0; round < kMaxExperts; ++round)
      for (size_t i = 0; i < layers_.size(); ++i)
        if (round < layers_[i]->shape().count && bytes + layers_[i]->slot_bytes() <= vram)
          ++slots[i], bytes += layers_[i]->slot_bytes();

    host_counts_ =
        new (memory_.emplace_back(device_.allocate_host(sizeof(ExpertCacheCounts))).get())
            ExpertCacheCounts;
    const ExpertScratch scratch{allocate<int32_t>(static_cast<size_t>(rows) * kMaxTopK),
                                allocate<ExpertMoves>(1), allocate<ExpertCacheCounts>(1),
                                host_counts_};
    device_.zero(scratch.counts, sizeof(ExpertCacheCounts));
    auto* next = allocate<uint8_t>(bytes);
    for (size_t i = 0; i < layers_.size(); ++i) {
      layers_[i]->start_cache(device_, next, slots[i], streamer_->staging(), scratch);
      next += slots[i] * layers_[i]->slot_bytes();
    }
  }

  void choose_shares() {
    rates_ = options_.rates
                 ? *options_.rates
                 : measure_rates(device_, weights_, streamer_->staging(), worker_->mailbox());
    shares_ = options_.invariant ? HostRates{.link = 1} : rates_;
    // Most of an MoE's offloaded bytes are experts.
    const Sparsity sparsity = layers_.empty() ? Sparsity{} : layers_.front()->sparsity();
    const bool all_pinned = std::ranges::all_of(weights_, &HostWeight::is_pinned);
    min_streamed_rows_ = options_.invariant && !all_pinned
                             ? 1
                             : shares_.min_streamed_rows(sparsity, kMaxSharedPrefillRows + 1);
  }

  void begin_pass() override {
    streamer_->stop();
    streamer_->begin_pass();
    worker_->wake();
  }

  bool try_run(const Op& op) override {
    return std::visit(
        [this](const auto& own) {
          if constexpr (requires { own.w; })
            return try_run(dynamic_cast<const MatrixHandle*>(&own.w), own);
          else if constexpr (requires { own.experts; })
            return try_run(dynamic_cast<const ExpertsHandle*>(&own.experts), own);
          else
            return false;
        },
        op);
  }

  template <class AnyHandle, class AnyOp>
  bool try_run(const AnyHandle* handle, const AnyOp& op) {
    if (handle == nullptr) return false;
    auto& weight = handle->weight;
    const int rows = op.out.rows;
    const bool prefills = !device_.stream().decodes();
    const bool streams = prefills && rows >= min_streamed_rows_;
    if (prefills) streamer_->note_use(weight);
    if (!streams) streamer_->stop();
    const double link_share = weight.is_pinned() ? shares_.link_share(weight.sparsity(), rows) : 0;
    if (streams) device_.stream().note("offload/stream");
    weight.run({device_, *streamer_, worker_->mailbox(), handle->index, streams, link_share}, op);
    return true;
  }

  GpuDevice& device_;
  StreamHandle stream_ = device_.stream().handle;
  OffloadOptions options_;
  std::unique_ptr<Device> cpu_;

  std::vector<std::unique_ptr<OffloadedMatrix>> matrices_;
  std::vector<std::unique_ptr<OffloadedExperts>> layers_;
  std::vector<HostWeight*> weights_;  // Both, as they were loaded.
  size_t pinned_bytes_ = 0, embedding_bytes_ = 0, tile_bytes_ = 0;
  Buffer tiles_;
  std::vector<Buffer> memory_;
  ExpertCacheCounts* host_counts_ = nullptr;

  HostRates rates_;
  HostRates shares_;  // The rates by which the work is divided.
  int min_streamed_rows_ = 0;
  std::unique_ptr<Streamer> streamer_;
  std::unique_ptr<CpuWorker> worker_;
};

}  // namespace

std::unique_ptr<Offload> offload_for(GpuDevice& device, const OffloadOptions& options) {
  return std::make_unique<GpuOffload>(device, options);
}

}  // namespace tessera::gpu
