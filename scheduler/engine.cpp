#include "scheduler/engine.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <utility>

#include "scheduler/constraints/matcher_workers.h"
#include "scheduler/scheduler.h"

namespace tessera {
namespace {

// The polling interval for the inbox and the device, while the engine waits only for a mask, an
// image or the disk.
constexpr std::chrono::microseconds kLongestWait{500};

// Estimates, from the last two steps, until when the device is busy with the step now running.
class Pace {
 public:
  void step_ended() {
    const Clock::time_point now = Clock::now();
    const Clock::duration took = now - std::exchange(last_end_, now);
    // The last quarter is for launching the step after it.
    busy_until_ = now + std::min(took, std::exchange(last_step_, took)) * 3 / 4;
  }

  Clock::time_point busy_until() const { return busy_until_; }

 private:
  Clock::time_point last_end_ = Clock::now();
  Clock::duration last_step_{};
  Clock::time_point busy_until_;
};

}  // namespace

// The engine's thread, and all that it shares with other threads.
class Engine::Loop {
 public:
  Loop(Runner& runner, const TierOptions& tiers)
      : runner_(runner), limits_(runner.limits()), scheduler_(runner, kPageTokens, tiers) {}

  const RunnerLimits& limits() const { return limits_; }

  Stream submit(Request request) {
    const auto sequences = make_sequences(std::move(request), limits_, cancel_signal_);
    {
      const std::lock_guard lock(mutex_);
      if (!failure_.empty()) throw EngineUnavailable(failure_);
      if (draining_) throw EngineUnavailable("the server is shutting down");
      std::erase_if(channels_, [](const auto& channel) { return channel.expired(); });
      channels_.push_back(sequences.front()->channel);
      inbox_.insert(inbox_.end(), sequences.begin(), sequences.end());
      idle_ = false;
    }
    work_.notify_one();
    return Stream(sequences.front()->channel);
  }

  EngineStats stats() const {
    const std::lock_guard lock(mutex_);
    EngineStats stats = stats_;
    stats.experts = runner_.expert_cache();
    stats.queued += static_cast<int>(inbox_.size());
    return stats;
  }

  std::string failure() const {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  void swap_out() {
    std::unique_lock lock(mutex_);
    if (failure_.empty() && !stopping_) {
      swap_due_ = true;
      idle_ = false;
      work_.notify_one();
      became_idle_.wait(lock, [&] { return idle_; });
    }
    if (!failure_.empty()) throw EngineUnavailable(failure_);
    if (stopping_) throw EngineUnavailable("the server is shutting down");
  }

  bool drain(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    draining_ = true;
    return became_idle_.wait_for(lock, timeout, [&] { return idle_; });
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      draining_ = stopping_ = true;
    }
    work_.notify_one();
    std::call_once(joined_, [&] { thread_.join(); });
  }

 private:
  void run() {
    try {
      while (await_work()) run_iteration();
    } catch (const std::bad_alloc&) {
      abandon("the engine has failed: out of memory");
    } catch (const std::exception& error) {
      fail(std::string("the engine has failed: ") + error.what());
    }
  }

  // False when the engine's thread should exit.
  bool await_work() {
    if (!scheduler_.idle()) return true;
    std::unique_lock lock(mutex_);
    while (inbox_.empty()) {
      if (std::exchange(swap_due_, false)) {
        lock.unlock();
        scheduler_.swap_out();
        report();
        lock.lock();
        continue;
      }
      set_idle();
      if (stopping_) return false;
      work_.wait(lock);
    }
    return true;
  }

  void run_iteration() {
    // Read before the inbox, so that the request that raised it is in the scheduler when we look.
    const bool cancelled = cancel_signal_->exchange(false);
    const bool stopping = take_inbox();
    if (cancelled) scheduler_.drop_cancelled();
    if (stopping) scheduler_.end_all(Finish::kCancelled);
    report();  // The next call may take a whole step.
    advance();
    report();
  }

  void advance() {
    const Clock::time_point now = Clock::now();
    const bool patient = now < pace_.busy_until();
    const Iteration iteration = scheduler_.advance(patient);
    if (iteration == Iteration::kStepEnded) pace_.step_ended();
    for (MatcherPtr& matcher : scheduler_.take_matchers()) workers_.post(std::move(matcher));
    if (iteration == Iteration::kAwaitsMask)
      workers_.wait(patient ? std::min(pace_.busy_until(), now + kLongestWait)
                            : now + kLongestWait);
    if (iteration == Iteration::kAwaitsDisk || iteration == Iteration::kAwaitsImage)
      std::this_thread::sleep_for(kLongestWait);
  }

  // Returns whether the engine is stopping, in which case nothing more can arrive.
  bool take_inbox() {
    std::unique_lock lock(mutex_);
    const auto arrivals = std::exchange(inbox_, {});
    stats_.queued += static_cast<int>(arrivals.size());
    const bool stopping = stopping_;
    lock.unlock();
    for (const SequencePtr& seq : arrivals) scheduler_.add(seq);
    return stopping;
  }

  void report() {
    {
      const std::lock_guard lock(mutex_);
      stats_ = scheduler_.stats();
    }
    scheduler_.deliver();
  }

  // The runner is not called again: after a device's error, even waiting for it may never end.
  void fail(const std::string& message) {
    spdlog::error("{}", message);
    {
      const std::lock_guard lock(mutex_);
      failure_ = message;
    }
    take_inbox();
    scheduler_.end_all(Finish::kError, message);
    report();
    const std::lock_guard lock(mutex_);
    set_idle();
  }

  // An allocation can fail half-way through any change, so not even the scheduler is called again.
  void abandon(const std::string& message) {
    spdlog::error("{}", message);
    const std::lock_guard lock(mutex_);
    failure_ = message;
    inbox_.clear();
    stats_.running = stats_.queued = 0;
    for (const auto& known : channels_)
      if (const auto channel = known.lock()) channel->fail(message);
    set_idle();
  }

  void set_idle() {  // With the mutex held.
    idle_ = true;
    became_idle_.notify_all();
  }

  const Runner& runner_;
  const RunnerLimits limits_;
  const CancelSignal cancel_signal_ = std::make_shared<std::atomic<bool>>(false);

  // Only for the engine's thread.
  Scheduler scheduler_;
  Pace pace_;
  MatcherWorkers workers_{2 * limits_.slots};  // A cancelled choice's mask may outlast its slot.

  mutable std::mutex mutex_;  // Guards the members down to the next blank line.
  std::condition_variable work_, became_idle_;
  std::vector<SequencePtr> inbox_;
  std::vector<std::weak_ptr<Channel>> channels_;
  EngineStats stats_;
  std::string failure_;
  bool idle_ = true;
  bool swap_due_ = false;
  bool draining_ = false;
  bool stopping_ = false;

  std::once_flag joined_;
  std::thread thread_{[this] { run(); }};  // Last, as it uses all the rest.
};

Engine::Engine(Runner& runner, const TierOptions& tiers)
    : loop_(std::make_unique<Loop>(runner, tiers)) {}
Engine::~Engine() { stop(); }

const RunnerLimits& Engine::limits() const { return loop_->limits(); }
Stream Engine::submit(Request request) { return loop_->submit(std::move(request)); }
EngineStats Engine::stats() const { return loop_->stats(); }
std::string Engine::failure() const { return loop_->failure(); }
void Engine::swap_out() { loop_->swap_out(); }
bool Engine::drain(std::chrono::milliseconds timeout) { return loop_->drain(timeout); }
void Engine::stop() { loop_->stop(); }

}  // namespace tessera
