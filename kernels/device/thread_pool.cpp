#include "kernels/device/thread_pool.h"

#include <hwy/cache_control.h>

#include <chrono>

namespace tessera::cpu {

template <class Predicate>
int ThreadPool::await(const std::atomic<int>& word, const Predicate& ready) const {
  const auto deadline = std::chrono::steady_clock::now() + spin_.load();
  while (true) {
    const int value = word.load();
    if (ready(value)) return value;
    if (std::chrono::steady_clock::now() < deadline)
      hwy::Pause();
    else
      word.wait(value);
  }
}

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::fork_join(const Job& job) {
  job_ = job;
  unfinished_ = job.tasks;
  unclaimed_ = job.tasks;
  ++generation_;
  generation_.notify_all();
  drain(0);
  await(unfinished_, [](int tasks) { return tasks == 0; });
}

void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int left = unclaimed_--; left > 0; left = unclaimed_--, ++finished)
    job_.call(job_.body, job_.tasks - left, thread);
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

void ThreadPool::serve(int thread) {
  int seen = 0;
  while (!stopping_) {
    seen = await(generation_, [seen](int generation) { return generation != seen; });
    drain(thread);
  }
}

}  // namespace tessera::cpu
