#include "runtime/tensor_parallel/parallel_runner.h"

#include <algorithm>
#include <stdexcept>
#include <thread>
#include <utility>

namespace tessera {

ParallelRunner::ParallelRunner(const ModelFiles& files,
                               std::vector<std::unique_ptr<Device>> devices,
                               const Placement& placement, const RunnerOptions& options)
    : model_(files, options, placement, *devices.front()),
      threads_(std::make_shared<DeviceThreads>(devices.size(), [this] {
        if (group_) group_->close();
      })) {
  const Footprint& footprint = model_.footprint();
  std::vector<size_t> free(devices.size());
  std::ranges::transform(devices, free.begin(), &Device::free_memory);
  const RunnerLimits common = footprint.fit(placement, options, free);
  memory_ = footprint.budgets(placement, common, free);

  std::vector<Device*> members(devices.size());
  for (int rank = 0; rank < std::ssize(devices); ++rank) {
    members[rank] = devices[rank].get();
    ranks_.push_back(std::make_unique<DeviceRunner>(
        files, std::move(devices[rank]), options,
        DeviceRunner::RankSetup{{rank, placement.shares}, common, threads_}));
  }
  RankGroup::Options sizes = footprint.collectives(common);
  sizes.staged = options.staged_copies;
  group_ = std::make_unique<RankGroup>(members, sizes);
  for (size_t rank = 0; rank < ranks_.size(); ++rank) ranks_[rank]->join(group_->rank(rank));
}

ParallelRunner::~ParallelRunner() {
  for (const auto& rank : ranks_) rank->drain();
  copier_.reset();
  group_.reset();
}

LoadReport ParallelRunner::report() const {
  LoadReport report{.memory = memory_, .has_peers = group_->is_direct()};
  for (const auto& rank : ranks_) report.shapes.push_back(&rank->shape());
  return report;
}

BlockCopier* ParallelRunner::copier() {
  if (copier_) return copier_.get();
  threads_->wait(threads_->mark());
  std::vector<DeviceCopier::Source> sources(ranks_.size());
  std::ranges::transform(ranks_, sources.begin(),
                         [](const auto& rank) { return rank->caches().front(); });
  copier_ = std::make_unique<DeviceCopier>(sources, *threads_);
  return copier_.get();
}

void ParallelRunner::start(int slot, const Sampling& sampling, KnownTokens known) {
  for (const auto& rank : ranks_) rank->start(slot, sampling, known);
}

void ParallelRunner::restore(int slot, int checkpoint_slot) {
  for (const auto& rank : ranks_) rank->restore(slot, checkpoint_slot);
}

void ParallelRunner::launch(std::span<const StepSpan> spans) {
  for (const auto& rank : ranks_) rank->launch(spans);
}

void ParallelRunner::sample_deferred(std::span<const DeferredSample> samples) {
  for (const auto& rank : ranks_) rank->sample_deferred(samples);
}

// Every rank is asked, so that any one's failure is seen.
bool ParallelRunner::ready() const {
  const auto ended = std::ranges::count_if(ranks_, &DeviceRunner::ready);
  if (!group_->has_failed()) return ended == std::ssize(ranks_);
  threads_->wait({});  // If a thread has failed, that is the cause to report.
  throw std::runtime_error(kRankStalled);
}

StepResult ParallelRunner::collect() {
  while (!ready()) std::this_thread::sleep_for(kPollInterval);
  for (size_t rank = 1; rank < ranks_.size(); ++rank) ranks_[rank]->collect();
  return ranks_.front()->collect();
}

}  // namespace tessera
