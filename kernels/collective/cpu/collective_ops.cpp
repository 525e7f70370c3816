// The collectives on the CPU, where a rank is a thread.
#include <atomic>
#include <bit>
#include <thread>

#include "kernels/collective/exchange.h"
#include "kernels/device/cpu/cpu_device.h"

namespace tessera::cpu {
namespace {

constexpr int kTileWords = Mailboxes::kTileWords;

float await_word(const Mailboxes& boxes, uint32_t& word, uint32_t tag) {
  const std::atomic_ref failed(*boxes.failed);
  for (uint32_t polls = 0; failed.load() == 0; ++polls) {
    const uint32_t bits = std::atomic_ref(word).load(std::memory_order_acquire);
    if ((bits & 1) == tag) return std::bit_cast<float>(bits & ~1U);
    if (polls == boxes.patience) failed.store(1);
    std::this_thread::yield();
  }
  return 0;
}

template <class Collective>
void exchange(Mailboxes& boxes, const Collective& work) {
  for (int first = 0; first < work.words(); first += kTileWords) {
    const int lane = first / kTileWords % Mailboxes::kLanes;
    const int slot = Mailboxes::slot(lane, boxes.turns[lane]);
    const uint32_t tag = Mailboxes::tag(boxes.turns[lane]++);
    const auto own = [&](int i) {
      return first + i < work.words() ? std::bit_cast<uint32_t>(work.own(first + i)) & ~1U : 0;
    };
    for (int r = 0; r < boxes.ranks; ++r)
      for (int i = 0; r != boxes.rank && i < kTileWords; ++i)
        std::atomic_ref(boxes.to[r][slot + i]).store(own(i) | tag, std::memory_order_release);
    for (int i = 0; i < std::min(kTileWords, work.words() - first); ++i) {
      float sum = 0;
      for (int r = 0; r < boxes.ranks; ++r) {
        const float value = r == boxes.rank ? std::bit_cast<float>(own(i))
                                            : await_word(boxes, boxes.from[r][slot + i], tag);
        work.take(first + i, r, boxes.ranks, value, work.base(first + i), sum);
      }
    }
  }
}

}  // namespace

template <>
void execute(CpuDevice& /*device*/, const AllReduceOp& op) {
  exchange(*op.mailboxes, Reduction{op});
}

template <>
void execute(CpuDevice& /*device*/, const AllGatherOp& op) {
  exchange(*op.mailboxes, Gathering{op});
}

template <>
void execute(CpuDevice& device, const SumActivationsOp& op) {
  const float* terms = dense(op.first).data;
  device.for_rows(op.out, [&](int row, int /*thread*/) {
    const size_t start = static_cast<size_t>(row) * op.out.cols;
    for (size_t i = start; i < start + op.out.cols; ++i) {
      float sum = 0;
      for (int term = 0; term < op.count; ++term)
        sum += terms[term * op.stride / sizeof(float) + i];
      op.out.data[i] = op.write == Write::kAdd ? op.out.data[i] + sum : sum;
    }
  });
}

}  // namespace tessera::cpu
