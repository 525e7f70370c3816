#include "scheduler/constraints/matcher_workers.h"

#include <algorithm>
#include <utility>

namespace tessera {

GuideWorkers::~GuideWorkers() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void GuideWorkers::post(GuidePtr guide) {
  std::unique_lock lock(mutex_);
  queue_.push_back(std::move(guide));
  const int wanted = std::min(++unfinished_, most_threads_);
  lock.unlock();
  if (std::ssize(threads_) < wanted) threads_.emplace_back([this] { run(); });
  posted_.notify_one();
}

void GuideWorkers::wait(std::chrono::steady_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  finished_.wait_until(lock, deadline, [&] { return news_; });
  news_ = false;
}

void GuideWorkers::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (closing_) return;
    GuidePtr guide = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    guide->work();
    guide.reset();
    lock.lock();
    --unfinished_;
    news_ = true;
    finished_.notify_one();
  }
}

}  // namespace tessera
