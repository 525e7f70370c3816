// The Runner over a Device: it owns the model's memory and the loop over its layers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/device.h"
#include "models/cache_memory.h"
#include "models/family.h"
#include "models/load.h"
#include "models/placement.h"
#include "models/runner.h"
#include "models/sizing.h"
#include "models/slot_samplers.h"
#include "models/step.h"
#include "models/step_batches.h"
#include "models/weight_set.h"
#include "models/workspace.h"

namespace tessera {

class DeviceRunner final : public Runner {
 public:
  // Loads the model onto `device`, unless it would not fit there.
  DeviceRunner(const ModelFiles& files, std::unique_ptr<Device> device,
               const RunnerOptions& options);
  ~DeviceRunner() override;

  const MemoryBudget& memory() const { return memory_; }
  const ModelShape& shape() const { return family_->shape(); }

  const RunnerLimits& limits() const override { return limits_; }
  void start(int slot, const Sampling& sampling, std::span<const Token> generated) override;
  void restore(int slot, int block) override;
  void launch(std::span<const StepSpan> spans) override;
  void sample_parked(std::span<const ParkedSample> samples) override;
  bool ready() const override;
  StepResult collect() override;

 private:
  // Logits that go to a slot's parking place.
  struct ParkedRow {
    int needed = 0;  // An index into Rows::needed.
    int slot = 0;
  };

  // A step between its launch and collect().
  struct Flight {
    bool forward = false;
    Buffer samples;  // Host memory.
    int sample_count = 0;
    std::vector<ParkedRow> parked;  // Their samples mean nothing.
    Buffer logits;                  // Host memory, which grows to the most that a step has kept.
    size_t logit_room = 0;
    size_t logit_count = 0;
    TileCounts tiles;
    std::unique_ptr<Event> ended;
  };

  // A step's spans, flattened on the host. Kept between steps for the vectors' capacity.
  struct Rows {
    std::vector<BatchSpan> spans;
    std::vector<Token> tokens;
    std::vector<int32_t> needed;       // The rows that need logits,
    std::vector<Token> needed_tokens;  // their tokens,
    std::vector<SampleRow> sampling;   // and what to do with each.
    std::vector<ParkedRow> parked;
    bool only_decodes = false;
    bool scores = false;
    bool keep_logits = false;
  };

  size_t working_bytes() const;
  void allocate_working_memory();
  int live_block(int slot) const { return limits_.retention.saved_states + slot; }

  void check(std::span<const StepSpan> spans) const;
  void check_cache(const StepSpan& span) const;
  void flatten(std::span<const StepSpan> spans);
  const SampleRow* upload_rows(StepInputs& inputs);
  Tensor run_layers(Step& step, int needed) const;
  void compute(const StepInputs& inputs, const SampleRow* sampling, float* kept_logits);
  void sample(Tensor logits, int first, const SampleRow* sampling, float* kept_logits);
  Flight& begin_flight(bool forward);
  void end_flight(Flight& flight, int samples);

  Placement placement_;  // First, because devices must outlive their memory.
  Device& device_;
  WeightSet weights_;
  std::unique_ptr<Family> family_;
  RunnerLimits limits_;
  int logit_rows_ = 0;
  int exit_layer_ = 0;
  MemoryBudget memory_;

  std::unique_ptr<StepBatches> batches_;
  std::unique_ptr<Workspace> workspace_;
  std::unique_ptr<SlotSamplers> samplers_;
  Buffer inputs_, samples_;  // One of each serves all steps, since the device takes them in turn.
  std::unique_ptr<CacheMemory> cache_;

  Rows rows_;
  std::vector<std::byte> packed_rows_;
  std::vector<Flight> flights_;  // A ring.
  uint64_t launched_ = 0;
  uint64_t collected_ = 0;
  int forward_flights_ = 0;
};

}  // namespace tessera
