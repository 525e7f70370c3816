#include "kernels/offload/gpu/cpu_worker.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <utility>

namespace tessera::gpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// A kernel cannot wake a thread, so the worker polls: at first without a pause, and then with one
// that is a small share of the time that it has idled.
constexpr Clock::duration kSpin = 20ms, kMaxPause = 100ms;
constexpr int kPauseShare = 64;

}  // namespace

CpuWorker::CpuWorker(GpuDevice& device, std::vector<HostWeight*> weights, int rows)
    : weights_(std::move(weights)) {
  size_t cols = 0, top_k = 0;
  for (const HostWeight* weight : weights_) {
    cols = std::max<size_t>(cols, weight->widest_row());
    top_k = std::max<size_t>(top_k, weight->sparsity().top_k);
  }
  const auto pin = [&]<class T>(T*& array, size_t count) {
    array = static_cast<T*>(memory_.emplace_back(device.allocate_host(sizeof(T) * count)).get());
    std::fill_n(array, count, T{});
  };
  pin(box_.header, 1);
  pin(box_.input, rows * cols);
  pin(box_.output, rows * cols);
  pin(box_.experts, rows * top_k);
  pin(box_.weights, rows * top_k);
  const Buffer& tickets = memory_.emplace_back(device.allocate(sizeof(Mailbox::Tickets)));
  box_.tickets = static_cast<Mailbox::Tickets*>(tickets.get());
  device.zero(box_.tickets, sizeof(Mailbox::Tickets));
  thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
}

void CpuWorker::wake() { woken_.release(); }

void CpuWorker::serve(const std::stop_token& stop) {
  const std::stop_callback on_stop(stop, [this] { wake(); });
  Mailbox::Header& header = *box_.header;
  uint32_t answered = 0;
  for (Clock::time_point busy = Clock::now(); !stop.stop_requested();) {
    const uint32_t posted = std::atomic_ref(header.posted).load(std::memory_order_acquire);
    if (posted != answered) {
      weights_[header.request.weight]->answer(header.request, box_);
      std::atomic_ref(header.answered).store(answered = posted, std::memory_order_release);
      busy = Clock::now();
    } else if (const Clock::duration idle = Clock::now() - busy; idle < kSpin) {
      hwy::Pause();
    } else if (woken_.try_acquire_for(std::min(idle / kPauseShare, kMaxPause))) {
      while (woken_.try_acquire()) continue;
      busy = Clock::now();
    }
  }
}

}  // namespace tessera::gpu
