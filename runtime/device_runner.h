// The Runner over any number of Devices: it owns the model's memory, and takes steps through its
// stages.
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
  bool has_peers() const;  // Whether data goes straight from each device to the next.

  const RunnerLimits& limits() const override { return limits_; }
  void start(int slot, const Sampling& sampling, KnownTokens known) override;
  void restore(int slot, int block) override;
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
    StepRows rows;               // If it only samples, just the choices.
    uint64_t awaited_steps = 0;  // It reads tokens from so many first steps, or may.
    DeviceThreads::Mark enqueued;
    std::vector<StageRun> stage_runs;
    Buffer samples;  // Host memory.
    Buffer logits;   // Host memory, which grows to the most that a step has kept.
    size_t logit_capacity = 0;
    size_t logit_count = 0;
  };

  // What joins a stage to the rest, unless it is the last. After every step, the last stage sends
  // it the token that each slot chose last.
  struct Handoff {
    std::unique_ptr<Link> onward, back;
    Buffer chosen;
    uint64_t steps_returned = 0;
  };

  // When a device's queue was at an event.
  struct Origin {
    std::unique_ptr<Event> event;
    double seconds = 0;
  };

  void allocate_working_memory(const Placement& placement, const RunnerOptions& options);
  void recount_memory(const RunnerOptions& options);
  void close_links();
  int last_stage() const { return static_cast<int>(stages_.size()) - 1; }

  InFlightStep& begin_step(bool forward);
  void post_early_stages(InFlightStep& pending);
  void end_step(InFlightStep& pending);
  bool has_ended(const InFlightStep& pending) const;

  // On the devices' threads.
  void run_early_stage(InFlightStep& pending, int index);
  void run_last_stage(InFlightStep& pending);
  void sample(const InFlightStep& pending, Tensor logits, int first);
  void end_last_stage(InFlightStep& pending);

  std::vector<std::unique_ptr<Device>> devices_;  // First, because they must outlive their memory.
  WeightSet weights_;
  std::unique_ptr<Family> family_;
  RunnerLimits limits_;
  std::vector<MemoryBudget> memory_;
  std::vector<Origin> origins_;

  std::vector<std::unique_ptr<Stage>> stages_;
  std::unique_ptr<RemoteExperts> remote_experts_;
  // The last stage's.
  std::unique_ptr<SlotSamplers> samplers_;
  std::vector<SampleRow> sampling_;
  Buffer samples_;
  std::unique_ptr<Port> to_host_;
  std::vector<Handoff> handoffs_;

  std::vector<InFlightStep> ring_;    // A ring.
  std::vector<uint64_t> sampled_by_;  // For each slot: so many first steps chose its last token.
  uint64_t launched_ = 0;
  uint64_t collected_ = 0;
  int forward_in_flight_ = 0;

  std::unique_ptr<DeviceThreads> threads_;  // Last, as they use all the rest.
};

}  // namespace tessera
