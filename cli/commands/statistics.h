#pragma once

#include <cmath>

namespace tessera::cli {

// A running mean and spread, by Welford's method.
class Statistics {
 public:
  void add(double value) {
    const double before = value - mean_;
    mean_ += before / ++count_;
    squares_ += before * (value - mean_);
  }

  double mean() const { return mean_; }
  double deviation() const { return count_ > 1 ? std::sqrt(squares_ / (count_ - 1)) : 0; }
  double error_of_mean() const { return deviation() / std::sqrt(count_); }

 private:
  double count_ = 0;
  double mean_ = 0;
  double squares_ = 0;
};

}  // namespace tessera::cli
