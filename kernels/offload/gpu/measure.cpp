#include "kernels/offload/gpu/measure.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "kernels/offload/gpu/copy_blocks.h"

namespace tessera::gpu {
namespace {

using Clock = std::chrono::steady_clock;

// The median of the weights' rates, taken in turn so that no cache holds them.
double cpu_rate(std::span<HostWeight* const> weights, int rows, const Mailbox& box) {
  constexpr std::chrono::milliseconds kDuration{50};
  std::vector<double> rates;
  for (const auto end = Clock::now() + kDuration; rates.empty() || Clock::now() < end;) {
    const size_t turn = rates.size();
    const Clock::time_point start = Clock::now();
    const size_t bytes = weights[turn % weights.size()]->exercise(
        rows, static_cast<int>(turn / weights.size()), box);
    rates.push_back(static_cast<double>(bytes) /
                    std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

}  // namespace

// The link and the CPU draw on one memory, so they are timed side by side, as they will work.
HostRates measure_rates(GpuDevice& device, std::span<HostWeight* const> weights, uint8_t* staging,
                        const Mailbox& box) {
  constexpr size_t kLinkBytes = size_t{2} << 30;
  constexpr int kMaxCopies = 64;
  const HostWeight& first = *weights.front();  // The first to be pinned, if any is.
  const auto start = device.create_event(Timing::kOn), end = device.create_event(Timing::kOn);
  const auto fetch = [&] {
    if (first.is_pinned())
      copy_blocks(device.stream(), {staging}, {first.mapped()}, {}, first.packed_bytes());
  };
  fetch();  // Loads the kernel.
  start->record();
  size_t fetched = 0;
  for (int i = 0; i < kMaxCopies && fetched < kLinkBytes; ++i, fetched += first.packed_bytes())
    fetch();
  end->record();
  HostRates rates{.cpu_read = cpu_rate(weights, 1, box),
                  .cpu_multiply = kMeasuredRows * cpu_rate(weights, kMeasuredRows, box)};
  end->wait();
  if (first.is_pinned()) rates.link = static_cast<double>(fetched) / end->seconds_since(*start);
  return rates;
}

}  // namespace tessera::gpu
