// Counts the generations that run or wait: to bound the queue, and to know when it has drained.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <mutex>

namespace tessera {

// Thread-safe.
class Intake {
 public:
  // One request's place in the queue, for as long as it lives. Both methods throw ApiError if the
  // queue is full.
  class Place {
   public:
    explicit Place(Intake& intake);
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;
    ~Place();

    void widen(size_t choices);

   private:
    Intake& intake_;
    size_t choices_ = 0;
  };

  bool draining() const;
  // Refuses new requests. True once all others have ended, or false at `deadline`.
  bool drain(std::chrono::steady_clock::time_point deadline);

 private:
  mutable std::mutex mutex_;
  std::condition_variable emptied_;
  int requests_ = 0;
  size_t choices_ = 0;
  bool draining_ = false;
};

}  // namespace tessera
