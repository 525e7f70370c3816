// The Runner over any number of Devices: it owns the model's memory, and runs each step through the
// pipeline's stages.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/device/link.h"
#include "runtime/device_threads.h"
#include "runtime/memory/footprint.h"
#include "runtime/remote_experts.h"
#include "runtime/slot_samplers.h"
#include "runtime/stage.h"

namespace tessera {

using FamilyReader = decltype(&read_family);

class DeviceRunner final : public Runner {
 public:
  // Loads the model, unless it would not fit. There is a device for each row of `placement`.
  DeviceRunner(const ModelFiles& files, std::vector<std::unique_ptr<Device>> devices,
               const Placement& placement, const RunnerOptions& options,
               FamilyReader read = read_family);
  ~DeviceRunner() override;

  const std::vector<MemoryBudget>& memory() const { return memory_; }
  const ModelShape& shape() const { return family_->shape(); }
  bool has_peers() const;  // Whether each device copies to the next peer to peer.

  const RunnerLimits& limits() const override { return limits_; }
  void start(int slot, const Sampling& sampling, KnownTokens known) override;
  void restore(int slot, int checkpoint_slot) override;
  void launch(std::span<const StepSpan> spans) override;
  void sample_deferred(std::span<const DeferredSample> samples) override;
  bool ready() const override;
  StepResult collect() override;

 private:
  // One stage's part in a step.
  struct StageRun {
    TileCounts tiles;
    std::unique_ptr<Event> began;  // Null unless stages are timed.
    std::unique_ptr<Event> ended;
  };

  // A step between its launch and collect().
  struct InFlightStep {
    bool forward = false;
    StepRows rows;               // If the step only samples, just `choices` is set.
    uint64_t awaited_steps = 0;  // It may read tokens that this many first steps sampled.
    DeviceThreads::Mark enqueued;
    std::vector<StageRun> stage_runs;
    Buffer samples;  // Host memory.
    Buffer logits;   // Host memory, which grows to the most logits that a step has kept.
    size_t logit_capacity = 0;
    size_t logit_count = 0;
  };

  // The links of a stage other than the last: `onward` to the next stage, and `back` from the last,
  // which after every step sends the pending tokens.
  struct Handoff {
    std::unique_ptr<Link> onward, back;
    Buffer pending;
    uint64_t steps_returned = 0;
  };

  // An event on a device's stream and its time on the host's clock, to convert StageRuns' times.
  struct Origin {
    std::unique_ptr<Event> event;
    double seconds = 0;
  };

  void allocate_working_memory(const Placement& placement, const RunnerOptions& options);
  void recount_memory(const RunnerOptions& options);
  void close_links();
  int last_stage() const { return static_cast<int>(stages_.size()) - 1; }

  InFlightStep& begin_step(bool forward);
  void post_early_stages(InFlightStep& step);
  void end_step(InFlightStep& step);
  bool has_ended(const InFlightStep& step) const;

  // On the devices' threads.
  void run_early_stage(InFlightStep& step, int index);
  void run_last_stage(InFlightStep& step);
  SampleRow sample_row(const Choice& choice) const;
  void sample(const InFlightStep& step, Tensor logits, int first);
  void propose_drafts(const InFlightStep& step);
  void end_last_stage(InFlightStep& step);

  std::vector<std::unique_ptr<Device>> devices_;  // First, because they must outlive their memory.
  WeightSet weights_;
  std::unique_ptr<Family> family_;
  RunnerLimits limits_;
  std::vector<MemoryBudget> memory_;
  std::vector<Origin> origins_;

  std::vector<std::unique_ptr<Stage>> stages_;
  std::unique_ptr<RemoteExperts> remote_experts_;
  // On the last stage's device.
  std::unique_ptr<SlotSamplers> samplers_;
  std::shared_ptr<Drafter> drafter_;  // Null unless spans may have drafts.
  std::vector<SampleRow> sampling_;
  Buffer samples_;
  std::unique_ptr<Port> to_host_;
  std::vector<Handoff> handoffs_;

  std::vector<InFlightStep> in_flight_;  // A ring buffer, indexed by the step's number.
  std::vector<uint64_t> sampled_by_;     // For each slot: launched_ just after its last sample.
  std::vector<int> pages_seen_;          // For each slot: see StepRows::assign().
  uint64_t launched_ = 0;
  uint64_t collected_ = 0;
  int forward_in_flight_ = 0;

  std::unique_ptr<DeviceThreads> threads_;  // Last, as they use all the rest.
};

}  // namespace tessera
