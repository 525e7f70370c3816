// Copies the fake runner's blocks. Unless it is quick, a copy runs as late as its order allows, so
// a block that is overwritten or read too early gives a sequence another's entries.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <limits>
#include <stdexcept>
#include <utility>

#include "kvcache/tiers/block_copier.h"
#include "tests/scheduler/fake_runner.h"

namespace tessera::testing {

class FakeCopier final : public BlockCopier {
 public:
  std::function<bool()> is_quick = [] { return false; };
  int allocations_left = std::numeric_limits<int>::max();

  explicit FakeCopier(FakeRunner& runner) : runner_(runner) {
    const Retention& kept = runner.limits().retention;
    sizes_.bytes[BlockKind::kPage] = runner.bytes_of({BlockKind::kPage}).size();
    if (kept.window > 0)
      sizes_.bytes[BlockKind::kWindowPage] = runner.bytes_of({BlockKind::kWindowPage}).size();
    if (kept.checkpoint_slots > 0)
      sizes_.bytes[BlockKind::kState] = runner.bytes_of({BlockKind::kState}).size();
    sizes_.chunk = (sizes_.bytes[BlockKind::kPage] + 3) / 4;
    runner.before_step = [this](int step) {
      for (; !fences_.empty() && fences_.front().first <= step; fences_.pop_front())
        run_until(fences_.front().second);
    };
  }

  size_t bytes_for(int pages) const { return pages * sizes_.bytes[BlockKind::kPage]; }

  size_t unfinished() const { return pending_.size(); }
  void finish() { run_until(ended_ + pending_.size()); }

  const BlockSizes& sizes() const override { return sizes_; }
  std::string layout() const override { return {}; }
  size_t spare_memory() const override { return std::numeric_limits<size_t>::max(); }
  std::shared_ptr<void> allocate(size_t bytes) override {
    if (allocations_left-- <= 0) throw std::runtime_error("out of memory");
    return std::make_shared<std::byte[]>(bytes);
  }

  void copy(CopyDirection direction, std::vector<BlockCopy> copies) override {
    for (const BlockCopy& copy : copies)
      if (direction == CopyDirection::kToDevice) runner_.overtake_restores(copy.block);
    pending_.push_back({direction, std::move(copies), runner_.launched()});
  }
  void order_steps_after(Ticket ticket) override {
    fences_.emplace_back(runner_.launched(), ticket);
  }
  bool done(Ticket ticket) override {
    if (is_quick()) run_until(ticket);
    return ticket <= ended_;
  }
  void wait(Ticket ticket) override { run_until(ticket); }

 private:
  struct Transfer {
    CopyDirection direction;
    std::vector<BlockCopy> copies;
    int earlier_steps;
  };

  void run_until(Ticket ticket) {
    while (ended_ < ticket) {
      if (runner_.run_until(pending_.at(0).earlier_steps)) continue;
      for (const auto& [block, chunks] : pending_.front().copies) {
        const std::span<std::byte> bytes = runner_.bytes_of(block);
        for (size_t at = 0; at < bytes.size(); at += sizes_.chunk) {
          std::byte *from = &bytes[at], *to = chunks.at(at / sizes_.chunk);
          if (pending_.front().direction == CopyDirection::kToDevice) std::swap(from, to);
          std::copy_n(from, std::min(sizes_.chunk, bytes.size() - at), to);
        }
      }
      pending_.pop_front();
      ++ended_;
    }
  }

  FakeRunner& runner_;
  BlockSizes sizes_;
  std::deque<Transfer> pending_;
  std::deque<std::pair<int, Ticket>> fences_;  // The first step that follows each.
  Ticket ended_ = 0;
};

}  // namespace tessera::testing
