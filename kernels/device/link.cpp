#include "kernels/device/link.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <random>
#include <stdexcept>

namespace tessera {
namespace {

bool delivers(Device& from, Port& sender, Device& to, const Port& receiver) {
  // A kernel writes a short message, and a copy engine a long one.
  constexpr size_t kShortBytes = 256, kBytes = size_t{4} << 20;
  std::vector<uint32_t> sent(kBytes / sizeof(uint32_t)), received(sent.size());
  std::ranges::generate(sent, std::minstd_rand());
  const Buffer source = from.allocate(kBytes), target = to.allocate(kBytes);
  to.zero(target.get(), kBytes);
  to.synchronize();
  from.upload(source.get(), sent.data(), kBytes);
  sender.push(receiver, target.get(), source.get(), kShortBytes);
  sender.push(receiver, static_cast<std::byte*>(target.get()) + kShortBytes,
              static_cast<std::byte*>(source.get()) + kShortBytes, kBytes - kShortBytes);
  from.synchronize();
  to.download(received.data(), target.get(), kBytes);
  to.synchronize();
  return received == sent;
}

}  // namespace

bool are_peers(Device& first, Device& second) {
  const std::unique_ptr<Port> one = first.open_port(), other = second.open_port();
  if (!one->connect(*other) || !other->connect(*one)) return false;
  if (delivers(first, *one, second, *other) && delivers(second, *other, first, *one)) return true;
  spdlog::warn("peer copies between {} and {} lose data, so the host's memory is used instead",
               first.info().name, second.info().name);
  return false;
}

Link::Link(Device& from, Device& to, const Options& options)
    : to_(to),
      sender_(from.open_port()),
      receiver_(to.open_port()),
      direct_(!options.staged && are_peers(from, to)),
      bytes_(options.bytes),
      paced_by_caller_(options.inbox != nullptr) {
  Device& pinning = from.info().name == "cpu" ? to : from;
  const auto memory = [&] {
    if (!direct_) return pinning.allocate_host(bytes_);
    return options.inbox ? options.inbox : to.allocate(bytes_);
  };
  for (int i = 0; i < options.messages; ++i)
    mailboxes_.push_back(
        {memory(), from.create_event(Timing::kOff), to.create_event(Timing::kOff)});
}

template <class Ready>
Link::Mailbox& Link::await_turn(const uint64_t& count, std::span<const Piece> pieces, Ready ready) {
  size_t bytes = 0;
  for (const Piece& piece : pieces) bytes += piece.bytes;
  if (bytes > bytes_) throw std::logic_error("a message is too large for its link");
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || ready(); });
  if (closed_) throw std::runtime_error("the other device has stopped");
  return mailboxes_[count % mailboxes_.size()];
}

void Link::advance(uint64_t& count) {
  {
    const std::lock_guard lock(mutex_);
    ++count;
  }
  changed_.notify_all();
}

void Link::send(std::span<const Piece> pieces) {
  const Mailbox& box =
      await_turn(sent_, pieces, [&] { return sent_ - received_ < mailboxes_.size(); });
  if (!paced_by_caller_ && sent_ >= mailboxes_.size()) sender_->await(*box.emptied);
  auto* next = static_cast<std::byte*>(box.memory.get());
  for (const auto [data, bytes] : pieces) {
    direct_ ? sender_->push(*receiver_, next, data, bytes) : sender_->deposit(next, data, bytes);
    next += bytes;
  }
  box.filled->record();
  advance(sent_);
}

void Link::receive(std::span<const Piece> pieces) {
  const Mailbox& box = await_turn(received_, pieces, [&] { return received_ < sent_; });
  receiver_->await(*box.filled);
  const auto* next = static_cast<const std::byte*>(box.memory.get());
  for (const auto [data, bytes] : pieces) {
    if (data != next) direct_ ? to_.copy(data, next, bytes) : receiver_->fetch(data, next, bytes);
    next += bytes;
  }
  if (!paced_by_caller_) box.emptied->record();
  advance(received_);
}

void Link::close() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  changed_.notify_all();
}

}  // namespace tessera
