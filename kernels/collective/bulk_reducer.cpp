#include "kernels/collective/bulk_reducer.h"

#include <algorithm>

namespace tessera {
namespace {

constexpr int kChunkRows = 512;  // A GEMM of fewer is slow, so chunks have a multiple of this.
constexpr size_t kAlignment = 256;

size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

}  // namespace

size_t BulkReducer::term_bytes(const Device& device, int rows, int cols) {
  return aligned(device.activation_bytes(rows, cols)) + 2 * kAlignment * kMaxChunks;
}

size_t BulkReducer::bytes(const Device& device, int ranks, int rows, int cols) {
  return ranks * term_bytes(device, rows, cols);
}

BulkReducer::BulkReducer(Device& device, int rank, int ranks, int rows, int cols)
    : device_(device),
      rank_(rank),
      term_bytes_(term_bytes(device, rows, cols)),
      terms_(device.allocate(ranks * term_bytes_)),
      outward_(device.open_copy_stream()),
      inward_(device.open_copy_stream()),
      port_(device.open_port()) {
  for (Outbox& outbox : outboxes_) {
    outbox.memory = device.allocate_host(term_bytes_);
    for (auto& event : outbox.filled) event = outward_->create_event(Timing::kOff);
  }
  for (auto& event : computed_) event = device.create_event(Timing::kOff);
  for (auto& event : arrived_) event = inward_->create_event(Timing::kOff);
}

void BulkReducer::run(std::span<const BulkReducer* const> all, Rendezvous& rendezvous,
                      const Term& term, Tensor out, Write write) {
  const int each = ((out.rows - 1) / (kMaxChunks * kChunkRows) + 1) * kChunkRows;
  const int chunks = (out.rows - 1) / each + 1;
  const size_t turn = calls_++ % outboxes_.size();
  const size_t stride = aligned(device_.activation_bytes(each, out.cols));
  const auto rows = [&](int chunk) { return std::min(each, out.rows - chunk * each); };
  const auto bytes = [&](int chunk) { return device_.activation_bytes(rows(chunk), out.cols); };
  const auto on_device = [&](size_t rank, int chunk) {
    return static_cast<std::byte*>(terms_.get()) + rank * term_bytes_ + chunk * stride;
  };
  const auto on_host = [&](size_t rank, int chunk) {
    return static_cast<std::byte*>(all[rank]->outboxes_[turn].memory.get()) + chunk * stride;
  };

  const Events& filled = outboxes_[turn].filled;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Activations own{on_device(rank_, chunk), rows(chunk), out.cols};
    device_.run(ToActivationsOp{term(chunk * each, rows(chunk)), own});
    computed_[chunk]->record();
    outward_->await(*computed_[chunk]);
    outward_->deposit(on_host(rank_, chunk), own.data, bytes(chunk));
    filled[chunk]->record();
  }
  rendezvous.meet();  // An event can be awaited only once it has been recorded.

  for (int chunk = 0; chunk < chunks; ++chunk) {
    inward_->await(*filled[chunk]);  // The last call has then finished with the memory.
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (all[rank] == this) continue;
      inward_->await(*all[rank]->outboxes_[turn].filled[chunk]);
      inward_->fetch(on_device(rank, chunk), on_host(rank, chunk), bytes(chunk));
    }
    arrived_[chunk]->record();
    port_->await(*arrived_[chunk]);
    const Tensor part{out.data + ptrdiff_t{chunk} * each * out.cols, rows(chunk), out.cols};
    device_.run(SumActivationsOp{{on_device(0, chunk), part.rows, part.cols},
                                 term_bytes_,
                                 static_cast<int>(all.size()),
                                 part,
                                 write});
  }
}

}  // namespace tessera
