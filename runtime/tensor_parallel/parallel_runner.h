// The Runner of a tensor split. Each rank is a DeviceRunner over its shard of the model, with a
// thread of its own, and all of them are given the same steps.
#pragma once

#include <memory>
#include <vector>

#include "kernels/collective/rank_group.h"
#include "runtime/device_runner.h"
#include "runtime/tensor_parallel/sharded_model.h"

namespace tessera {

class ParallelRunner final : public Runner {
 public:
  // Loads the model, unless it would not fit. There is a device for each row of `placement`.
  ParallelRunner(const ModelFiles& files, std::vector<std::unique_ptr<Device>> devices,
                 const Placement& placement, const RunnerOptions& options);
  ~ParallelRunner() override;

  LoadReport report() const;

  const RunnerLimits& limits() const override { return ranks_.front()->limits(); }
  BlockCopier* copier() override;
  void start(int slot, const Sampling& sampling, KnownTokens known) override;
  void restore(int slot, int checkpoint_slot) override;
  void launch(std::span<const StepSpan> spans) override;
  void sample_deferred(std::span<const DeferredSample> samples) override;
  bool ready() const override;
  StepResult collect() override;

 private:
  ShardedModel model_;
  std::vector<MemoryBudget> memory_;
  // These two use the ranks' devices, so the destructor frees them first.
  std::unique_ptr<RankGroup> group_;
  std::unique_ptr<DeviceCopier> copier_;
  std::shared_ptr<DeviceThreads> threads_;
  std::vector<std::unique_ptr<DeviceRunner>> ranks_;
};

}  // namespace tessera
