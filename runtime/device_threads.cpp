#include "runtime/device_threads.h"

#include <utility>

namespace tessera {

DeviceThreads::DeviceThreads(int count, Job interrupt)
    : interrupt_(std::move(interrupt)), lanes_(count) {
  for (Lane& lane : lanes_) threads_.emplace_back([this, &lane] { serve(lane); });
}

void DeviceThreads::stop() {
  halt(nullptr);
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

void DeviceThreads::post(int thread, Job job) {
  if (lanes_.empty()) return job();
  Lane& lane = lanes_[thread];
  {
    const std::lock_guard lock(mutex_);
    lane.jobs.push_back(std::move(job));
    ++lane.posted;
  }
  lane.work.notify_one();
}

DeviceThreads::Mark DeviceThreads::mark() const {
  const std::lock_guard lock(mutex_);
  Mark mark;
  mark.reserve(lanes_.size());
  for (const Lane& lane : lanes_) mark.push_back(lane.posted);
  return mark;
}

bool DeviceThreads::reached(const Mark& mark) const {
  const std::lock_guard lock(mutex_);
  return has_passed(mark);
}

void DeviceThreads::wait(const Mark& mark) const {
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [&] { return has_passed(mark); });
}

bool DeviceThreads::has_passed(const Mark& mark) const {
  if (failure_) std::rethrow_exception(failure_);
  for (size_t i = 0; i < mark.size(); ++i)
    if (lanes_[i].done < mark[i]) return false;
  return true;
}

void DeviceThreads::serve(Lane& lane) {
  std::unique_lock lock(mutex_);
  while (true) {
    lane.work.wait(lock, [&] { return stopping_ || !lane.jobs.empty(); });
    if (stopping_) return;
    const Job job = std::move(lane.jobs.front());
    lane.jobs.pop_front();
    lock.unlock();
    try {
      job();
    } catch (...) {
      return halt(std::current_exception());
    }
    lock.lock();
    ++lane.done;
    progress_.notify_all();
  }
}

void DeviceThreads::halt(const std::exception_ptr& failure) {
  {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(stopping_, true)) failure_ = failure;
  }
  for (Lane& lane : lanes_) lane.work.notify_one();
  progress_.notify_all();
  interrupt_();
}

}  // namespace tessera
