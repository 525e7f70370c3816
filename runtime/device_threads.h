// A thread for each device. A CPU device computes within its calls, so only threads let it overlap
// with another device.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace tessera {

// Several devices are polled, as waiting for one would miss the failure of another.
inline constexpr std::chrono::microseconds kPollInterval{20};

class DeviceThreads {
 public:
  using Job = std::function<void()>;
  using Mark = std::vector<uint64_t>;  // A count of posted jobs for each thread.

  // With no threads, jobs run within post(). Otherwise the first job that throws stops them all,
  // and `interrupt` must then wake any job that waits for another. It is also called at the end.
  DeviceThreads(int count, Job interrupt);
  ~DeviceThreads() { stop(); }
  DeviceThreads(const DeviceThreads&) = delete;
  DeviceThreads& operator=(const DeviceThreads&) = delete;

  void post(int thread, Job job);
  void stop();  // Drops the jobs that have not begun, and waits for the others.

  Mark mark() const;                     // Follows every job posted so far.
  bool reached(const Mark& mark) const;  // This and wait() throw the first failure.
  void wait(const Mark& mark) const;

 private:
  struct Lane {
    std::deque<Job> jobs;
    std::condition_variable work;
    uint64_t posted = 0;
    uint64_t done = 0;
  };

  void serve(Lane& lane);
  void halt(const std::exception_ptr& failure);
  bool has_passed(const Mark& mark) const;

  Job interrupt_;

  mutable std::mutex mutex_;  // Guards the members down to the next blank line.
  mutable std::condition_variable progress_;
  std::vector<Lane> lanes_;
  std::exception_ptr failure_;
  bool stopping_ = false;

  std::vector<std::thread> threads_;
};

}  // namespace tessera
