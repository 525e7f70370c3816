// A barrier for the ranks' threads, which cannot hang.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <stdexcept>
#include <thread>

namespace tessera {

inline constexpr const char* kRankStalled = "a device of the tensor split has stopped answering";

class Rendezvous {
 public:
  Rendezvous(int threads, std::chrono::milliseconds patience)
      : threads_(threads), patience_(patience) {}

  // Returns once every thread has called it as often. Throws after close(), or the patience.
  void meet() {
    constexpr std::chrono::microseconds kSpin{500}, kNap{50};
    const uint64_t complete = (arrivals_++ / threads_ + 1) * threads_;
    const auto start = std::chrono::steady_clock::now();
    while (arrivals_ < complete) {
      const auto waited = std::chrono::steady_clock::now() - start;
      if (closed_ || waited > patience_) throw std::runtime_error(kRankStalled);
      waited < kSpin ? std::this_thread::yield() : std::this_thread::sleep_for(kNap);
    }
  }

  void close() { closed_ = true; }

 private:
  uint64_t threads_;
  std::chrono::milliseconds patience_;
  std::atomic<uint64_t> arrivals_ = 0;
  std::atomic<bool> closed_ = false;
};

}  // namespace tessera
