#include "kernels/device/timed_device.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

namespace tessera {
namespace {

template <class AnyOp>
std::string label(const AnyOp& op) {
  if constexpr (requires { op.w; })
    return fmt::format("{} {}x{}", AnyOp::kName, op.w.rows(), op.w.cols());
  else
    return AnyOp::kName;
}

class Timer final : public TimedDevice {
 public:
  using TimedDevice::TimedDevice;

  std::vector<OpTime> take_times() override {
    device_->synchronize();
    while (!running_.empty()) idle_.push_back(retire_oldest());
    std::vector<OpTime> times;
    for (auto& [op, time] : std::exchange(totals_, {})) times.push_back(std::move(time));
    std::ranges::sort(times, std::greater{}, &OpTime::seconds);
    return times;
  }

  void run(const Op& op) override {
    timed(std::visit([](const auto& own) { return label(own); }, op), [&] { device_->run(op); });
  }
  void upload(void* to, const void* from, size_t bytes) override {
    timed("upload", [&] { device_->upload(to, from, bytes); });
  }
  void download(void* to, const void* from, size_t bytes) override {
    timed("download", [&] { device_->download(to, from, bytes); });
  }
  void copy(void* to, const void* from, size_t bytes) override {
    timed("copy", [&] { device_->copy(to, from, bytes); });
  }
  void zero(void* to, size_t bytes) override {
    timed("zero", [&] { device_->zero(to, bytes); });
  }
  void replay(uint64_t /*key*/, const std::function<void()>& ops) override { ops(); }

 private:
  struct Bracket {
    std::unique_ptr<Event> before, after;
    std::string op;
  };

  template <class Enqueue>
  void timed(std::string op, const Enqueue& enqueue) {
    Bracket bracket = free_bracket();
    bracket.op = std::move(op);
    bracket.before->record();
    enqueue();
    bracket.after->record();
    running_.push_back(std::move(bracket));
  }

  Bracket free_bracket() {
    if (!idle_.empty()) {
      Bracket bracket = std::move(idle_.back());
      idle_.pop_back();
      return bracket;
    }
    if (!running_.empty() && running_.front().after->done()) return retire_oldest();
    return {device_->create_event(Timing::kOn), device_->create_event(Timing::kOn)};
  }

  Bracket retire_oldest() {
    Bracket bracket = std::move(running_.front());
    running_.pop_front();
    OpTime& total = totals_[bracket.op];
    total.op = bracket.op;
    total.calls += 1;
    total.seconds += bracket.after->seconds_since(*bracket.before);
    return bracket;
  }

  std::deque<Bracket> running_;
  std::vector<Bracket> idle_;
  std::map<std::string, OpTime> totals_;
};

}  // namespace

std::unique_ptr<TimedDevice> time_ops(std::unique_ptr<Device> device) {
  return std::make_unique<Timer>(std::move(device));
}

}  // namespace tessera
