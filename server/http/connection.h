// Clients' sockets: how many may be open, and how long each may keep the server waiting.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string_view>

#include "server/http/tls.h"
#include "server/limits.h"

namespace tessera {

using Seconds = std::chrono::duration<double>;

struct ConnectionLimits {
  Seconds read_timeout{kReadTimeoutSeconds};
  Seconds write_timeout{kWriteTimeoutSeconds};
  Seconds idle_timeout{kKeepAliveSeconds};
  size_t connections = kMaxConnections;
  size_t spares = kSpareConnections;
};

// The time for which the server will yet wait on a client. Waiting spends it, and each byte that
// moves earns some back, so a trickle runs out as a stall does.
class Patience {
 public:
  explicit Patience(Seconds most) : most_(most), left_(most) {}

  bool wait(int socket, short events);  // False if it runs out first, and from then on.
  void earn(size_t bytes);
  void renew() { left_ = most_; }
  bool exhausted() const { return exhausted_; }

 private:
  Seconds most_, left_;
  bool exhausted_ = false;
};

// All open connections. Thread-safe.
class Connections {
 public:
  explicit Connections(const ConnectionLimits& limits) : limits_(limits) {}

  // Ends their reading at once, and their writing at `deadline`, unless all have closed by then.
  void close(std::chrono::steady_clock::time_point deadline);

 private:
  friend class Connection;

  bool join(int socket);  // Returns whether it is a spare, which may displace the oldest spare.
  void leave(int socket);
  void shut_all(int how);

  const ConnectionLimits limits_;
  std::mutex mutex_;
  std::condition_variable emptied_;
  std::set<int> regular_;
  std::deque<int> spare_;
  std::atomic<bool> closing_ = false;
};

// A client's connection, which owns its socket. One thread uses it.
class Connection {
 public:
  Connection(Connections& all, int socket, const TlsContext* tls = nullptr);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  bool await_request();  // False if none is to come.
  void take_no_more() { last_request_ = true; }

  // As recv() and send(): the bytes moved, 0 at the end of the input, or -1.
  ssize_t read(std::span<char> into);
  ssize_t write(std::string_view bytes);

  int socket() const { return socket_; }
  bool encrypted() const { return tls_.has_value(); }
  bool spare() const { return spare_; }  // It is beyond the limit, and good for one brief request.
  bool timed_out() const { return reading_.exhausted(); }
  bool server_closing() const { return all_.closing_; }

 private:
  Patience patience(Seconds usual) const;
  ssize_t receive(Patience& patience);
  void end_output();

  Connections& all_;
  const int socket_;
  const bool spare_;
  std::optional<TlsSession> tls_;
  Patience reading_, writing_;
  bool last_request_ = false;
  std::array<char, 16384> buffer_;
  std::string_view unread_;  // Of the buffer.
};

}  // namespace tessera
