// Runs a test on every kernel set of every device, and judges what it wrote.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "kernels/device/device.h"

namespace tessera::test {

inline constexpr std::array kPhases = {Phase::kPrefill, Phase::kDecode};

inline const char* name_of(Phase phase) { return phase == Phase::kDecode ? "decode" : "prefill"; }

// The coarsest rounding in a kernel. kInt8 is for activations in groups of 32, and allows kF16 too.
enum Precision : uint8_t { kF32, kF16, kInt8 };

struct Kernel {
  std::string name;  // In the Trace.
  Precision precision;
  // The kernel that may run instead, for several tokens and a large matrix.
  std::string if_large;
};

// What a kernel set promises.
struct Promise {
  bool gpu;
  std::string set;
  Precision activation_precision;
  Kernel (*gemm)(Phase phase, int tokens, bool quantised);  // Whether any part is.
  std::string (*attention)(Phase phase, HeadShape shape);
};

// A right answer, and how far from it each Precision may land.
struct Expected {
  size_t index = 0;
  double value = 0;
  std::array<double, 3> tolerance = {};
};

// One kernel set of one device.
class Target {
 public:
  Target(const std::string& device, const DeviceOptions& options);

  Device& device() const { return *device_; }
  const Promise& promise() const { return *promise_; }

  Phase phase() const { return phase_; }
  void set_phase(Phase phase);
  // The phases in which the target has GEMMs of its own. The CPU's serve both.
  std::span<const Phase> gemm_phases() const {
    return std::span(kPhases).first(promise_->gpu ? 2 : 1);
  }

  // Names the inputs for the failures that follow, empties the trace, and goes back to prefill.
  void begin(const std::string& inputs);
  // Prints only a test case's first few failures.
  void expect(bool passed, const std::string& complaint);
  // Every output must be finite, also those without an Expected.
  void expect_close(const std::string& what, std::span<const float> got, int cols,
                    std::span<const Expected> expected, Precision precision);
  // Of the kernels of `op`, exactly these ran since begin() or the last call.
  Trace expect_kernels(const std::string& op, const std::set<std::string>& kernels);

  // Memory that holds `data`, or else NaN, with guard bytes behind it.
  Buffer guarded(const void* data, size_t bytes);
  // Also checks the guard.
  void read(const void* from, size_t bytes, void* to);

 private:
  std::unique_ptr<Device> device_;
  const Promise* promise_;
  Phase phase_ = Phase::kPrefill;
  Buffer staging_;
  size_t staging_bytes_ = 0;
  std::string inputs_;
  const void* test_case_ = nullptr;
  int failures_ = 0;
};

enum class Where : uint8_t { kEverywhere, kGpus, kCpu };

// Says that the test case is skipped if there is none.
bool has_gpu();

void for_each_target(const std::string& inputs, const std::function<void(Target&)>& test,
                     Where where = Where::kEverywhere);

// For the oracles.
void parallel_for(int count, const std::function<void(int)>& body);

template <class T>
class Array {
 public:
  Array(Target& target, size_t size)
      : target_(target), size_(size), memory_(target.guarded(nullptr, size * sizeof(T))) {}
  Array(Target& target, const std::vector<T>& values)
      : target_(target),
        size_(values.size()),
        memory_(target.guarded(values.data(), size_ * sizeof(T))) {}

  T* data() const { return size_ == 0 ? nullptr : static_cast<T*>(memory_.get()); }
  void write(const std::vector<T>& values) const {
    target_.device().upload(data(), values.data(), values.size() * sizeof(T));
  }
  std::vector<T> read() const {
    std::vector<T> values(size_);
    target_.read(memory_.get(), size_ * sizeof(T), values.data());
    return values;
  }

 private:
  Target& target_;
  size_t size_;
  Buffer memory_;
};

class TestTensor : public Array<float> {
 public:
  TestTensor(Target& target, int rows, int cols)
      : Array(target, static_cast<size_t>(rows) * cols), rows_(rows), cols_(cols) {}
  TestTensor(Target& target, const std::vector<float>& values, int cols)
      : Array(target, values), rows_(static_cast<int>(values.size()) / cols), cols_(cols) {}

  operator Tensor() const { return {data(), rows_, cols_}; }  // NOLINT(*-explicit-*)
  operator Slice() const { return Tensor(*this); }            // NOLINT(*-explicit-*)

 private:
  int rows_, cols_;
};

class TestActivations {
 public:
  TestActivations(Target& target, int rows, int cols)
      : target_(target),
        bytes_(target, target.device().activation_bytes(rows, cols)),
        activations_{bytes_.data(), rows, cols} {}

  operator Activations() const { return activations_; }  // NOLINT(*-explicit-*)
  std::vector<float> read() const;

 private:
  Target& target_;
  Array<uint8_t> bytes_;
  Activations activations_;
};

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0;
}

}  // namespace tessera::test
