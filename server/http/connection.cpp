#include "server/http/connection.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace tessera {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kLinger{1};

// For a result of recv() or send().
Transfer plain(ssize_t bytes, short events) {
  const bool would_block = bytes < 0 && (errno == EAGAIN || errno == EINTR);
  return {bytes, would_block ? events : short{0}};
}

}  // namespace

bool Patience::wait(int socket, short events) {
  pollfd watched{.fd = socket, .events = events};
  while (!exhausted_) {
    const Clock::time_point start = Clock::now();
    const auto ms = std::chrono::ceil<std::chrono::milliseconds>(std::max(left_, Seconds(0)));
    const int ready = poll(&watched, 1, static_cast<int>(ms.count()));
    left_ -= Clock::now() - start;
    if (ready > 0 && ms.count() > 0) return true;
    exhausted_ = left_ <= Seconds(0);
  }
  return false;
}

void Patience::earn(size_t bytes) {
  left_ = std::min(most_, left_ + Seconds(static_cast<double>(bytes) / kMinBytesPerSecond));
}

bool Connections::join(int socket) {
  const std::scoped_lock lock(mutex_);
  if (closing_) shutdown(socket, SHUT_RD);
  if (regular_.size() < limits_.connections) {
    regular_.insert(socket);
    return false;
  }
  if (spare_.size() >= limits_.spares) {
    shutdown(spare_.front(), SHUT_RDWR);
    spare_.pop_front();
  }
  spare_.push_back(socket);
  return true;
}

void Connections::leave(int socket) {
  const std::scoped_lock lock(mutex_);
  regular_.erase(socket);
  std::erase(spare_, socket);
  emptied_.notify_all();
}

void Connections::shut_all(int how) {
  for (const int socket : regular_) shutdown(socket, how);
  for (const int socket : spare_) shutdown(socket, how);
}

void Connections::close(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  closing_ = true;
  shut_all(SHUT_RD);
  emptied_.wait_until(lock, deadline, [this] { return regular_.empty() && spare_.empty(); });
  shut_all(SHUT_RDWR);
}

Connection::Connection(Connections& all, int socket, const TlsContext* tls)
    : all_(all),
      socket_(socket),
      spare_(all.join(socket)),
      reading_(patience(all.limits_.read_timeout)),
      writing_(patience(all.limits_.write_timeout)) {
  if (tls != nullptr) tls_.emplace(*tls, socket);
}

Connection::~Connection() {
  end_output();
  tls_.reset();  // What is left is only discarded.
  if (last_request_) {
    // Closing on unread input would reset the connection, and could take the response with it.
    Patience lingering(kLinger);
    const Clock::time_point end = Clock::now() + kLinger;
    while (receive(lingering) > 0 && Clock::now() < end) continue;
  }
  all_.leave(socket_);
  close(socket_);
}

void Connection::end_output() {
  if (tls_) tls_->say_goodbye();
  shutdown(socket_, SHUT_WR);
}

Patience Connection::patience(Seconds usual) const {
  return Patience(spare_ ? std::min(usual, Seconds(kSpareSeconds)) : usual);
}

bool Connection::await_request() {
  if (last_request_ || reading_.exhausted() || writing_.exhausted()) return false;
  reading_.renew();
  writing_.renew();
  Patience idling = patience(all_.limits_.idle_timeout);
  return !unread_.empty() || receive(idling) > 0;
}

ssize_t Connection::receive(Patience& patience) {
  while (!patience.exhausted()) {
    const auto [size, awaits] =
        tls_ ? tls_->read(buffer_)
             : plain(recv(socket_, buffer_.data(), buffer_.size(), MSG_DONTWAIT), POLLIN);
    if (size >= 0) {
      unread_ = {buffer_.data(), static_cast<size_t>(size)};
      return size;
    }
    if (awaits == 0 || !patience.wait(socket_, awaits)) break;
  }
  return -1;
}

ssize_t Connection::read(std::span<char> into) {
  // After a refusal httplib reads the body from its start, so it may wait for more than will come.
  if (last_request_) end_output();
  if (unread_.empty()) {
    const ssize_t size = receive(reading_);
    if (size <= 0) return size;
    reading_.earn(size);
  }
  const size_t size = unread_.copy(into.data(), into.size());
  unread_.remove_prefix(size);
  return static_cast<ssize_t>(size);
}

ssize_t Connection::write(std::string_view bytes) {
  while (!writing_.exhausted()) {
    const auto [size, awaits] =
        tls_ ? tls_->write(bytes)
             : plain(send(socket_, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL),
                     POLLOUT);
    if (size > 0 || bytes.empty()) {
      writing_.earn(size);
      return size;
    }
    if (awaits == 0 || !writing_.wait(socket_, awaits)) break;
  }
  return -1;
}

}  // namespace tessera
