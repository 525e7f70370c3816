// Decode's all-reduce at Qwen3.8-27B's width, through the host's memory. One card cannot wait for
// another, so its peer's mailbox is its own: it reads back across the link what it has written.
#include <fmt/format.h>

#include <cstring>

#include "bench/ops/op_bench.h"

namespace tessera::op_bench {

void bench_collectives(OpBench& bench) {
  constexpr int kCols = 5120;
  constexpr uint32_t kPatience = 1 << 20;
  constexpr size_t kCalls = 128;
  Device& device = bench.device();
  const Buffer pinned = device.allocate_host(Mailboxes::kBytes);
  const Buffer failed = device.allocate_host(sizeof(uint32_t));
  std::memset(pinned.get(), 0, Mailboxes::kBytes);
  auto* const words = static_cast<uint32_t*>(pinned.get());
  const Mailboxes loop{.ranks = 2,
                       .to = {nullptr, words},
                       .from = {nullptr, words},
                       .patience = kPatience,
                       .failed = new (failed.get()) uint32_t(0)};
  const Buffer boxes = device.allocate(sizeof loop);
  device.upload(boxes.get(), &loop, sizeof loop);
  device.set_phase(Phase::kDecode);
  for (const int rows : bench.token_counts()) {
    if (rows > kMaxDecodeRows) continue;
    const size_t count = size_t{kCols} * rows;
    const Buffer term = bench.random_floats(count), sum = bench.random_floats(count);
    const AllReduceOp op{static_cast<Mailboxes*>(boxes.get()),
                         {static_cast<float*>(term.get()), rows, kCols},
                         {static_cast<float*>(sum.get()), rows, kCols},
                         Write::kAdd};
    bench.report(fmt::format("all-reduce, {} x {}", rows, kCols),
                 {.bytes = static_cast<double>(sizeof(float) * count)}, kCalls, true,
                 [&](size_t /*call*/) { device.run(op); });
  }
}

}  // namespace tessera::op_bench
