// Logs how far a long load has come.
#pragma once

#include <spdlog/spdlog.h>

#include <chrono>
#include <cstddef>

#include "weights/file.h"

namespace tessera {

class LoadProgress {
 public:
  explicit LoadProgress(size_t total) : total_(total) {}

  void add(size_t bytes) {
    constexpr std::chrono::seconds kInterval{5};
    done_ += bytes;
    const auto now = std::chrono::steady_clock::now();
    if (now - logged_ < kInterval) return;
    logged_ = now;
    spdlog::info("loading: {}% of {}", 100 * done_ / total_, format_bytes(total_));
  }

 private:
  size_t total_;
  size_t done_ = 0;
  std::chrono::steady_clock::time_point logged_ = std::chrono::steady_clock::now();
};

}  // namespace tessera
