// The devices that share every layer of a model (tensor parallelism), and how they communicate.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kernels/collective/bulk_reducer.h"
#include "kernels/collective/rendezvous.h"
#include "kernels/device/link.h"

namespace tessera {

class Rank;

class RankGroup {
 public:
  struct Options {
    int rows = 0;  // The most in an all-reduce,
    int cols = 0;
    size_t gathered = 0;  // the most floats in a rank's part of an all-gather,
    size_t message = 0;   // and the most bytes in a broadcast.
    bool staged = false;  // Go through the host's memory even between peers.
    // How long a thread waits for another. A kernel gives up sooner: see kPollsEachMillisecond.
    std::chrono::milliseconds patience{60000};
  };

  // The devices must be idle, and outlive it. Each rank is then used by a thread of its own.
  RankGroup(std::span<Device* const> devices, const Options& options);
  ~RankGroup();
  static size_t bytes(const Device& device, int ranks, const Options& options);  // On each device.

  Rank& rank(size_t index) const { return *ranks_[index]; }
  bool is_direct() const { return direct_; }

  // Any thread may call these.
  bool has_failed() const;  // A rank has given up, and no result since then means anything.
  void close();             // Ends every wait, now and later.

 private:
  friend class Rank;

  std::vector<Mailboxes> connect(std::span<Device* const> devices, const Options& options);

  Rendezvous rendezvous_;
  bool direct_ = true;
  Buffer failed_;
  std::vector<Buffer> mailbox_memory_;
  std::vector<std::unique_ptr<Link>> broadcasts_;  // From the first rank to each other.
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::vector<const BulkReducer*> reducers_;
};

// All ranks must make the same calls, in the same order.
class Rank {
 public:
  Rank(RankGroup& group, Device& device, const Mailboxes& mailboxes,
       const RankGroup::Options& options);

  int index() const { return index_; }

  // Memory for this rank's term or part. It lasts until the collective that takes it.
  Tensor scratch(int rows, int cols) const {
    return {static_cast<float*>(scratch_.get()), rows, cols};
  }

  // out = or += the sum of the ranks' scratch(). Every rank gets the same bits.
  void all_reduce(Tensor out, Write write, Phase phase);
  // The same, of a GEMM's results. Prefill sends some rows while it multiplies the next.
  void all_reduce(const GemmOp& gemm, Phase phase);
  // Rank r's scratch() becomes the columns of `out` from cuts[r] up to cuts[r + 1].
  void all_gather(std::span<const int> cuts, Tensor out);
  void broadcast(Piece piece);  // From the first rank.

  void replay(uint64_t key, const std::function<void()>& ops);  // In place of Device::replay().

 private:
  enum class Graph : uint8_t { kNone, kBegun, kMet };

  void exchange(const Op& op);
  Mailboxes* mailboxes() const { return static_cast<Mailboxes*>(mailboxes_.get()); }

  friend class RankGroup;
  RankGroup& group_;
  Device& device_;
  int index_;
  Buffer mailboxes_, scratch_;
  BulkReducer reducer_;
  Graph graph_ = Graph::kNone;
};

}  // namespace tessera
