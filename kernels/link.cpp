#include "kernels/link.h"

#include <stdexcept>

namespace tessera {
namespace {

// The CPU works within its calls, so its thread does the waiting.
class HostPort final : public Port {
 public:
  explicit HostPort(Device& device) : device_(device) {}

  void await(const Event& event) override {
    if (!event.done()) event.wait();
  }
  void fetch(void* to, const void* from, size_t bytes) override { device_.upload(to, from, bytes); }
  bool connect(const Port& /*peer*/) override { return false; }
  void push(const Port& /*peer*/, void* /*to*/, const void* /*from*/, size_t /*bytes*/) override {
    throw std::logic_error("the CPU has no peers");
  }

 private:
  Device& device_;
};

}  // namespace

std::unique_ptr<Port> open_port(Device& device) {
  if (auto* owner = dynamic_cast<PortOwner*>(&device)) return owner->make_port();
  std::unique_ptr<Port> port = gpu::open_port(device);
  return port ? std::move(port) : std::make_unique<HostPort>(device);
}

Link::Link(Device& from, Device& to, Options options)
    : from_(from),
      to_(to),
      sender_(open_port(from)),
      receiver_(open_port(to)),
      direct_(!options.staged && sender_->connect(*receiver_)),
      bytes_(options.bytes) {
  Device& pinning = from.info().name == "cpu" ? to : from;
  for (int i = 0; i < options.messages; ++i)
    mailboxes_.push_back({direct_ ? to.allocate(bytes_) : pinning.allocate_host(bytes_),
                          from.create_event(), to.create_event()});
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
  if (sent_ >= mailboxes_.size()) sender_->await(*box.emptied);
  auto* next = static_cast<std::byte*>(box.memory.get());
  for (const auto [data, bytes] : pieces) {
    direct_ ? sender_->push(*receiver_, next, data, bytes) : from_.download(next, data, bytes);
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
    direct_ ? to_.copy(data, next, bytes) : receiver_->fetch(data, next, bytes);
    next += bytes;
  }
  box.emptied->record();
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
