// The one queue between the engine's thread and a request's Stream.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "scheduler/request.h"

namespace tessera {

// Raised by any cancellation, so that the engine need not look at each request in each step. It
// wakes nobody: an engine that has requests never sleeps for long.
using CancelSignal = std::shared_ptr<std::atomic<bool>>;

class Channel {
 public:
  Channel(int choices, CancelSignal signal);

  int choices() const { return static_cast<int>(cancelled_.size()); }

  void push(Update update);
  void fail(const std::string& error);  // Ends the choices that have not ended.
  std::vector<Update> wait(std::chrono::milliseconds timeout);
  bool done() const;

  void cancel(int choice);
  bool cancelled(int choice) const { return cancelled_[choice]; }

 private:
  std::vector<std::atomic<bool>> cancelled_;
  CancelSignal signal_;

  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Update> updates_;
  std::vector<bool> ended_;
  int open_choices_;
};

}  // namespace tessera
