#include "scheduler/constraints/matcher_workers.h"

#include <algorithm>
#include <utility>

namespace tessera {

MatcherWorkers::~MatcherWorkers() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void MatcherWorkers::post(MatcherPtr matcher) {
  std::unique_lock lock(mutex_);
  queue_.push_back(std::move(matcher));
  const int wanted = std::min(++unfinished_, most_threads_);
  lock.unlock();
  if (std::ssize(threads_) < wanted) threads_.emplace_back([this] { run(); });
  posted_.notify_one();
}

void MatcherWorkers::wait(std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  finished_.wait_until(lock, deadline, [&] { return news_; });
  news_ = false;
}

void MatcherWorkers::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (closing_) return;
    MatcherPtr matcher = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    matcher->work();
    matcher.reset();
    lock.lock();
    --unfinished_;
    news_ = true;
    finished_.notify_one();
  }
}

}  // namespace tessera
