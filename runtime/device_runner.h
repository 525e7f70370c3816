// The Runner over any number of Devices: it owns the model's memory, and runs each step's forward
// passes through the pipeline's stages.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/device/link.h"
#include "kernels/offload/offload.h"
#include "runtime/device_copier.h"
#include "runtime/device_threads.h"
#include "runtime/memory/footprint.h"
#include "runtime/model.h"
#include "runtime/remote_experts.h"
#include "runtime/slot_samplers.h"
#include "runtime/speculative/drafter.h"
#include "runtime/stage.h"

namespace tessera {

// What the start-up log says of a loaded model.
struct LoadReport {
  std::vector<const ModelShape*> shapes;  // The model's, or else each rank's.
  std::vector<MemoryBudget> memory;
  const Offload* offload = nullptr;
  Sleeper* sleeper = nullptr;
  bool has_peers = false;  // The devices copy peer to peer.
};

class DeviceRunner final : public Runner {
 public:
  // Loads the model, unless it would not fit. There is a device for each row of `placement`.
  DeviceRunner(const ModelFiles& files, std::vector<std::unique_ptr<Device>> devices,
               const Placement& placement, const RunnerOptions& options,
               FamilyReader read = read_family);
  ~DeviceRunner() override;

  const ModelShape& shape() const { return model_.shape; }
  LoadReport report() const;

  // As one rank of a ParallelRunner, which has settled the limits of all. It runs on thread
  // `shard.rank()`, once it has joined the others.
  struct RankSetup {
    Shard shard;
    RunnerLimits limits;
    std::shared_ptr<DeviceThreads> threads;
  };
  DeviceRunner(const ModelFiles& files, std::unique_ptr<Device> device,
               const RunnerOptions& options, const RankSetup& setup);
  void join(Rank& rank);
  std::vector<DeviceCopier::Source> caches() const;
  void drain();  // Ends the steps in flight, so that their memory can be freed.

  const RunnerLimits& limits() const override { return limits_; }
  BlockCopier* copier() override;
  ExpertCacheCounts expert_cache() const override;
  void start(int slot, const Sampling& sampling, KnownTokens known) override;
  void restore(int slot, int checkpoint_slot) override;
  void launch(std::span<const StepSpan> spans) override;
  void sample_deferred(std::span<const DeferredSample> samples) override;
  bool ready() const override;
  StepResult collect() override;

 private:
  // One stage's part in a pass.
  struct StageRun {
    TileCounts tiles;
    std::unique_ptr<Event> began;  // Null unless stages are timed.
    std::unique_ptr<Event> ended;
  };

  // Work between its launch and collect(). Only a forward pass runs on the earlier stages.
  struct Pass {
    enum class Kind : uint8_t { kForward, kDraft, kSample };

    Kind kind = Kind::kForward;
    bool ends_step = false;
    double launched_at = 0;
    StepRows rows;  // Unless it is a forward pass, just `choices` is set.
    Drafter::Plan drafts;
    uint64_t awaited_passes = 0;  // It may read tokens that this many first passes sampled.
    DeviceThreads::Mark enqueued;
    std::vector<StageRun> stage_runs;
    Buffer samples;  // Host memory.
    Buffer pending;  // Host memory, for the drafts of deferred samples.
    Buffer logits;   // Host memory, which grows to the most logits that a pass has kept.
    size_t logit_capacity = 0;
    size_t logit_count = 0;  // 0 unless they are kept. Pooled results take their place.

    float* reserve_logits(Device& device);  // Null unless they are kept.
  };

  // The links of a stage other than the last: `onward` to the next stage, and `back` from the last,
  // which after every pass sends the pending tokens.
  struct Handoff {
    std::unique_ptr<Link> onward, back;
    Buffer pending;
    uint64_t passes_returned = 0;
  };

  // An event on a device's stream and its time on the host's clock, to convert StageRuns' times.
  struct Origin {
    std::unique_ptr<Event> event;
    double seconds = 0;
  };

  void load(const Placement& placement, const RunnerOptions& options);
  void allocate_working_memory(const Placement& placement, const RunnerOptions& options);
  void recount_memory(const RunnerOptions& options);
  void close_links();
  int last_stage() const { return static_cast<int>(stages_.size()) - 1; }

  void launch_drafts(std::span<const StepSpan> spans, bool keep_logits);
  Pass& begin_pass(Pass::Kind kind, bool ends_step);
  void post_to(int stage, DeviceThreads::Job job) {
    threads_->post(first_thread_ + stage, std::move(job));
  }
  void post(Pass& pass, std::function<void()> last_stage_work);
  const Pass& in_flight(uint64_t number) const { return in_flight_[number % in_flight_.size()]; }
  const Pass& end_of_oldest_step() const;
  bool has_ended(const Pass& pass) const;
  void add_results(const Pass& pass, StepResult& result) const;

  // On the devices' threads.
  void run_early_stage(Pass& pass, int index);
  void run_last_stage(Pass& pass);
  void run_drafter(Pass& pass);
  void sample_masked(Pass& pass, std::span<const uint32_t> masks);
  void begin_sampling(Stage& stage, const StepRows& rows);
  TileCounts run_sampling(Stage& stage, const StepRows& rows, float* kept_logits);
  void sample(const Stage& stage, Tensor logits, int first);
  void verify(const Stage& stage);
  void end_last_stage(Pass& pass);

  std::vector<std::unique_ptr<Device>> devices_;  // First, because they must outlive their memory.
  std::unique_ptr<Offload> offload_;              // Null unless the placement offloads weights.
  Sleeper* sleeper_ = nullptr;
  Model model_;
  RunnerLimits limits_;
  bool pads_ = false;  // Decode passes are padded to their buckets.
  std::vector<MemoryBudget> memory_;
  std::vector<Origin> origins_;

  std::vector<std::unique_ptr<Stage>> stages_;
  std::unique_ptr<RemoteExperts> remote_experts_;
  // On the last stage's device.
  std::unique_ptr<SlotSamplers> samplers_;
  std::unique_ptr<Drafter> drafter_;  // Null unless the model has one.
  std::vector<SampleRow> sampling_;
  Buffer samples_;
  std::unique_ptr<Port> to_host_;
  std::vector<Handoff> handoffs_;
  std::unique_ptr<DeviceCopier> copier_;  // Null until it is asked for.

  std::vector<Pass> in_flight_;       // A ring buffer, indexed by the pass's number.
  std::vector<uint64_t> sampled_by_;  // For each slot: launched_ just after its last sample.
  std::vector<SlotHistory> histories_;
  uint64_t launched_ = 0;  // Passes.
  uint64_t collected_ = 0;
  double last_end_ = 0;        // Of a step, as collect() saw it.
  int forward_in_flight_ = 0;  // Steps.
  int sampling_in_flight_ = 0;

  Rank* rank_ = nullptr;
  int first_thread_ = 0;
  std::shared_ptr<DeviceThreads> threads_;  // Last, as they use all the rest.
};

}  // namespace tessera
