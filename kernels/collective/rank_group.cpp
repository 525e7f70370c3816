#include "kernels/collective/rank_group.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

namespace tessera {
namespace {

// A poll takes about a microsecond, so a kernel has a tenth of a thread's patience. It needs less,
// as its peers are enqueued before it starts.
constexpr uint32_t kPollsEachMillisecond = 100;

size_t scratch_bytes(const RankGroup::Options& options) {
  return sizeof(float) *
         std::max(static_cast<size_t>(options.rows) * options.cols, options.gathered);
}

std::atomic_ref<uint32_t> flag_in(const Buffer& memory) {
  return std::atomic_ref(*static_cast<uint32_t*>(memory.get()));
}

}  // namespace

RankGroup::RankGroup(std::span<Device* const> devices, const Options& options)
    : rendezvous_(static_cast<int>(devices.size()), options.patience),
      failed_(devices.front()->allocate_host(sizeof(uint32_t))) {
  flag_in(failed_) = 0;
  for (const Mailboxes& own : connect(devices, options)) {
    Device& device = *devices[own.rank];
    ranks_.push_back(std::make_unique<Rank>(*this, device, own, options));
    reducers_.push_back(&ranks_.back()->reducer_);
    if (own.rank > 0)
      broadcasts_.push_back(std::make_unique<Link>(
          *devices.front(), device, Link::Options{options.message, 2, options.staged}));
  }
  for (Device* device : devices) device->synchronize();
}

RankGroup::~RankGroup() = default;

size_t RankGroup::bytes(const Device& device, int ranks, const Options& options) {
  return ranks * Mailboxes::kBytes + scratch_bytes(options) +
         BulkReducer::bytes(device, ranks, options.rows, options.cols);
}

// A mailbox lies with its reader if the writer can reach that, and otherwise on the host.
std::vector<Mailboxes> RankGroup::connect(std::span<Device* const> devices,
                                          const Options& options) {
  const auto count = static_cast<int>(devices.size());
  std::vector<Mailboxes> all(count);
  for (int writer = 0; writer < count; ++writer) {
    Mailboxes& own = all[writer];
    own.rank = writer;
    own.ranks = count;
    own.patience = kPollsEachMillisecond * options.patience.count();
    own.failed = static_cast<uint32_t*>(failed_.get());
    for (int reader = 0; reader < count; ++reader) {
      if (reader == writer) continue;
      Device& to = *devices[reader];
      const bool direct =
          !options.staged && to.info().sees_peer_writes && are_peers(*devices[writer], to);
      void* memory = mailbox_memory_
                         .emplace_back(direct ? to.allocate(Mailboxes::kBytes)
                                              : to.allocate_host(Mailboxes::kBytes))
                         .get();
      if (direct)
        to.zero(memory, Mailboxes::kBytes);
      else
        std::memset(memory, 0, Mailboxes::kBytes);
      own.to[reader] = all[reader].from[writer] = static_cast<uint32_t*>(memory);
      own.shares_card |= to.info().name == devices[writer]->info().name;
      direct_ &= direct;
    }
  }
  return all;
}

bool RankGroup::has_failed() const { return flag_in(failed_) != 0; }

void RankGroup::close() {
  flag_in(failed_) = 1;
  rendezvous_.close();
  for (const auto& link : broadcasts_) link->close();
}

Rank::Rank(RankGroup& group, Device& device, const Mailboxes& mailboxes,
           const RankGroup::Options& options)
    : group_(group),
      device_(device),
      index_(mailboxes.rank),
      mailboxes_(device.allocate(sizeof mailboxes)),
      scratch_(device.allocate(scratch_bytes(options))),
      reducer_(device, index_, mailboxes.ranks, options.rows, options.cols) {
  device.upload(mailboxes_.get(), &mailboxes, sizeof mailboxes);
}

void Rank::all_reduce(Tensor out, Write write, Phase phase) {
  const Tensor term = scratch(out.rows, out.cols);
  if (phase == Phase::kDecode) return exchange(AllReduceOp{mailboxes(), term, out, write});
  const auto rows_of_term = [&](int first, int count) {
    return Tensor{term.data + ptrdiff_t{first} * term.cols, count, term.cols};
  };
  reducer_.run(group_.reducers_, group_.rendezvous_, rows_of_term, out, write);
}

void Rank::all_reduce(const GemmOp& gemm, Phase phase) {
  const auto multiply = [&](int first, int count) {
    const Tensor term = scratch(count, gemm.out.cols);
    device_.run(GemmOp{.x = gemm.x, .w = gemm.w, .out = term, .first_row = first});
    return term;
  };
  if (phase == Phase::kPrefill)
    return reducer_.run(group_.reducers_, group_.rendezvous_, multiply, gemm.out, gemm.write);
  multiply(0, gemm.out.rows);
  all_reduce(gemm.out, gemm.write, phase);
}

void Rank::all_gather(std::span<const int> cuts, Tensor out) {
  AllGatherOp op{mailboxes(), scratch(out.rows, cuts[index_ + 1] - cuts[index_]), {}, out};
  op.cuts.fill(out.cols);
  std::ranges::copy(cuts, op.cuts.begin());
  exchange(op);
}

void Rank::broadcast(Piece piece) {
  group_.rendezvous_.meet();  // A Link would wait for ever.
  if (index_ > 0) return group_.broadcasts_[index_ - 1]->receive({&piece, 1});
  for (const auto& link : group_.broadcasts_) link->send({&piece, 1});
}

// Loading a kernel or allocating can wait for the whole card, and hold up other threads' launches.
// So the threads meet before and after they launch kernels that wait for each other.
void Rank::exchange(const Op& op) {
  Rendezvous& rendezvous = group_.rendezvous_;
  if (graph_ == Graph::kNone) rendezvous.meet();
  if (graph_ == Graph::kBegun) {
    device_.graph_break([&rendezvous] { rendezvous.meet(); });
    graph_ = Graph::kMet;
  }
  device_.run(op);
  if (graph_ == Graph::kNone) rendezvous.meet();
}

void Rank::replay(uint64_t key, const std::function<void()>& ops) {
  graph_ = Graph::kBegun;
  device_.replay(key, ops);
  graph_ = Graph::kNone;
  group_.rendezvous_.meet();
}

}  // namespace tessera
