// Fork and join for ops that last microseconds.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

namespace tessera::cpu {

// The caller works too, and waits only for tasks that a worker has begun. A worker that the system
// has not scheduled therefore delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // How long an idle thread spins before it sleeps.
  void set_spin(std::chrono::microseconds spin) { spin_ = spin; }

  // Calls body(task, thread) for every task in [0, tasks), the lowest first. It must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks > 1 && !workers_.empty()) {
      fork_join({tasks, &body, [](const void* erased, int task, int thread) {
                   (*static_cast<const Body*>(erased))(task, thread);
                 }});
    } else {
      for (int task = 0; task < tasks; ++task) body(task, 0);
    }
  }

 private:
  struct Job {
    int tasks = 0;
    const void* body = nullptr;
    void (*call)(const void* body, int task, int thread) = nullptr;
  };

  template <class Predicate>
  int await(const std::atomic<int>& word, const Predicate& ready) const;
  void fork_join(const Job& job);
  void drain(int thread);
  void serve(int thread);
  void stop();

  static constexpr size_t kCacheLine = 64;

  alignas(kCacheLine) std::atomic<int> unclaimed_ = 0;
  alignas(kCacheLine) std::atomic<int> unfinished_ = 0;
  alignas(kCacheLine) std::atomic<int> generation_ = 0;
  std::atomic<bool> stopping_ = false;
  // Longer than the gap between two ops, far shorter than a time slice.
  std::atomic<std::chrono::microseconds> spin_{std::chrono::microseconds{60}};
  Job job_;  // Read only by a thread that holds an unfinished task.
  std::vector<std::thread> workers_;
};

}  // namespace tessera::cpu
