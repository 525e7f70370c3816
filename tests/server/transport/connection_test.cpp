// Connections over pairs of sockets, and the limits that need no model.
#include "server/http/connection.h"

#include <doctest/doctest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <string>

#include "server/api_error.h"
#include "server/http/intake.h"

namespace tessera {
namespace {

struct Peer {
  explicit Peer(Connections& all) : server(all, open()) {}
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer() { close(client); }

  int open() {
    int ends[2] = {};
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    client = ends[0];
    return ends[1];
  }

  bool says(std::string_view bytes) const {
    return send(client, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
  }

  int client;  // Set by open().
  Connection server;
};

constexpr Seconds kBrief{0.01};

TEST_CASE("beyond the limit a connection is a spare, and the oldest spare makes way") {
  Connections all({.connections = 1, .spares = 1});
  {
    const Peer first(all), second(all), third(all);
    CHECK_FALSE(first.server.spare());
    CHECK(third.server.spare());
    CHECK(first.says("a"));
    CHECK_FALSE(second.says("a"));
    CHECK(third.says("a"));
  }
  CHECK_FALSE(Peer(all).server.spare());
}

TEST_CASE("a client that is idle, or stalls either way, is let go") {
  Connections all({.read_timeout = kBrief, .write_timeout = kBrief, .idle_timeout = kBrief});
  Peer peer(all);
  CHECK_FALSE(peer.server.await_request());
  REQUIRE(peer.says("GE"));
  REQUIRE(peer.server.await_request());
  std::string bytes(1 << 16, ' ');
  SUBCASE("sending") {
    CHECK(peer.server.read(bytes) == 2);
    CHECK(peer.server.read(bytes) == -1);
    CHECK(peer.server.timed_out());
  }
  SUBCASE("receiving") {
    while (peer.server.write(bytes) > 0) continue;
  }
  CHECK_FALSE(peer.server.await_request());
}

TEST_CASE("closing wakes idle connections, and cuts off responses at the deadline") {
  Connections all({});
  Peer peer(all);
  all.close({});
  CHECK_FALSE(peer.server.await_request());
  CHECK(peer.server.write("late") == -1);
}

TEST_CASE("the queue is bounded in choices too") {
  Intake intake;
  {
    Intake::Place wide(intake), next(intake);
    wide.widen(kMaxOpenChoices);
    CHECK_THROWS_AS(next.widen(1), ApiError);
  }
  CHECK_NOTHROW(Intake::Place(intake).widen(kMaxOpenChoices));
}

}  // namespace
}  // namespace tessera
