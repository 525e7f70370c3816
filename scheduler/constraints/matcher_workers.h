// The threads that compute grammar matchers' token masks.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "scheduler/constraints/grammar_matcher.h"

namespace tessera {

// A thread is added whenever all are busy, so that no mask queues behind a slow one. One thread
// calls the methods.
class MatcherWorkers {
 public:
  explicit MatcherWorkers(int most_threads) : most_threads_(most_threads) {}
  ~MatcherWorkers();  // Waits for the work that has begun.

  void post(MatcherPtr matcher);
  // Returns at `deadline`, or as soon as some matcher has become ready since the last call.
  void wait(std::chrono::steady_clock::time_point deadline);

 private:
  void run();

  int most_threads_;
  std::vector<std::thread> threads_;

  std::mutex mutex_;  // Guards the members down to the next blank line.
  std::condition_variable posted_, finished_;
  std::deque<MatcherPtr> queue_;
  int unfinished_ = 0;
  bool news_ = false;
  bool closing_ = false;
};

}  // namespace tessera
