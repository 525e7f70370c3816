// A real model behind the real server, while a device or the host's memory fails.
#include <arpa/inet.h>
#include <doctest/doctest.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "runtime/load.h"
#include "server/service.h"
#include "tests/models/tiny_deepseek4.h"
#include "tests/runtime/checked_device.h"
#include "tests/server/one_model.h"
#include "tests/server/scarce_memory.h"

namespace tessera::test {
namespace {

using doctest::Contains;
using Names = std::vector<std::string>;

constexpr std::chrono::seconds kHang{120};

// One request on a connection of its own.
class Call {
 public:
  Call(int port, const std::string& path, const std::string& body = "") {
    const sockaddr_in address{.sin_family = AF_INET,
                              .sin_port = htons(static_cast<uint16_t>(port)),
                              .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const timeval patience{.tv_sec = kHang.count()};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    REQUIRE(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    const std::string request =
        fmt::format("{} {} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{}",
                    body.empty() ? "GET" : "POST", path, body.size(), body);
    send(socket_, request.data(), request.size(), MSG_NOSIGNAL);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { close(socket_); }

  doctest::String reply() const {
    std::string text;
    std::array<char, 4096> piece{};
    for (ssize_t size = 0; (size = read(socket_, piece.data(), piece.size())) > 0;)
      text.append(piece.data(), size);
    return text.c_str();
  }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
};

Tokenizer numbered_tokens() {
  Vocabulary vocabulary{.alphabet = Alphabet::Characters, .tokens = {"a"}};
  for (int id = 1; id < TinyModel::kVocab; ++id)
    vocabulary.tokens.push_back(fmt::format("t{}", id));
  vocabulary.scores.resize(vocabulary.tokens.size());
  return Tokenizer(vocabulary);
}

struct Backend {
  Backend(const ModelFiles& files, const Names& names, SplitMode mode)
      : loaded(load_model(files, open_checked(names, faults),
                          {.pool_tokens = 1024,
                           .slots = 2,
                           .step_tokens = 128,
                           .split = mode,
                           .shares = std::vector<double>(names.size(), 1)})) {}

  std::array<Faults, 2> faults;
  LoadedModel loaded;
  Engine engine{*loaded.runner};
};

struct Server : Backend {
  Server(const ModelFiles& files, const Names& names, SplitMode mode)
      : Backend(files, names, mode) {
    service.serve(models);
  }

  Call health() const { return {http.port(), "/health"}; }
  Call complete(const std::string& body) const { return {http.port(), "/v1/completions", body}; }

  void await_requests(int count) const {
    const auto deadline = std::chrono::steady_clock::now() + kHang;
    while (engine.stats().running + engine.stats().queued < count) {
      REQUIRE(std::chrono::steady_clock::now() < deadline);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  ServedModel model{"tiny", engine, numbered_tokens()};
  OneModel models{model};
  Service service{{}};
  HttpServer http{"127.0.0.1", 0, service};
};

const std::string kShort = R"({"prompt":[1,2,3],"max_tokens":2})";
const std::string kLong = R"({"prompt":[1,2,3],"max_tokens":400})";
const std::string kStreamed = R"({"prompt":[4,5],"max_tokens":400,"stream":true})";

// Two requests run and one waits when the device fails, in an op or silently in its queue.
void check_failure(Server& server, Faults& device, bool in_queue) {
  CHECK(server.complete(kShort).reply() == Contains("HTTP/1.1 200"));
  CHECK(server.health().reply() == Contains("HTTP/1.1 200"));
  device.paused = true;
  const Call whole = server.complete(kLong);
  const Call streamed = server.complete(kStreamed);
  const Call third = server.complete(kLong);
  server.await_requests(3);
  if (in_queue)
    device.lost = true;
  else
    device.ops_to_fail = 300;
  device.paused = false;
  device.paused.notify_all();

  for (const Call* call : {&whole, &third}) {
    const doctest::String reply = call->reply();
    CHECK(reply == Contains("HTTP/1.1 50"));
    CHECK(reply == Contains("the device has broken"));
  }
  const doctest::String events = streamed.reply();
  CHECK(events == Contains(R"(data: {"error":)"));
  CHECK(events != Contains("[DONE]"));
  const doctest::String health = server.health().reply();
  CHECK(health == Contains("HTTP/1.1 503"));
  CHECK(health == Contains("the device has broken"));
  const doctest::String refusal = server.complete(kShort).reply();
  CHECK(refusal == Contains("HTTP/1.1 503"));
  CHECK(refusal == Contains("device_failure"));
}

TEST_CASE("faults: either device's failure ends every request, and turns /health red") {
  const TinyDeepSeek model;
  const ModelFiles files = model.save();
  for (const Names& pair : device_pairs())
    for (const SplitMode mode : {SplitMode::kLayer, SplitMode::kExpert})
      for (const int failing : {0, 1})
        for (const bool in_queue : {false, true}) {
          CAPTURE(pair[0] + "," + pair[1]);
          CAPTURE(mode);
          CAPTURE(failing);
          CAPTURE(in_queue);
          Server server(files, pair, mode);
          check_failure(server, server.faults[failing], in_queue);
        }
}

TEST_CASE("faults: a request that finds no memory is refused, and the next is served") {
  constexpr size_t kLarge = 1 << 16;
  const TinyModel model;
  const Server server(model.save(), {"cpu"}, SplitMode::kNone);
  const std::string body = fmt::format(R"({{"prompt":"{}"}})", std::string(2 * kLarge, 'a'));
  for (int nth = 1;; ++nth) {
    const FailingAllocation failure(nth, kLarge);
    const doctest::String reply = server.complete(body).reply();
    if (!FailingAllocation::has_failed()) {
      CHECK(nth > 1);
      CHECK(reply == Contains("maximum context length"));
      break;
    }
    CHECK(reply == Contains("HTTP/1.1 503"));
    CHECK(reply == Contains("out of memory"));
    CHECK(server.complete(kShort).reply() == Contains("HTTP/1.1 200"));
  }
}

// Each choice's tokens. It must end once, and with `error` if that is not its length.
std::vector<std::vector<Token>> read_choices(Stream stream, int choices, const char* error) {
  std::vector<std::vector<Token>> tokens(choices);
  std::vector<int> outcomes(choices);
  while (!stream.done()) {
    const std::vector<Update> updates = stream.wait(kHang);
    REQUIRE_FALSE(updates.empty());
    for (const Update& update : updates) {
      if (update.token) tokens[update.choice].push_back(update.token->token);
      if (!update.outcome) continue;
      ++outcomes[update.choice];
      if (update.outcome->finish != Finish::kLength) CHECK(update.outcome->error.ends_with(error));
    }
  }
  CHECK((outcomes == std::vector(choices, 1)));
  return tokens;
}

TEST_CASE("faults: whichever allocation fails in the engine, every choice ends") {
  constexpr int kChoices = 3;
  const TinyModel model;
  const ModelFiles files = model.save();
  const Request request{
      .prompts = {std::vector<Token>(70, 5)}, .choices = kChoices, .max_tokens = 3};
  for (const Names& names : {Names{"cpu"}, Names{"cpu", "cpu"}}) {
    Backend healthy(files, names, SplitMode::kLayer);
    const auto expected = read_choices(healthy.engine.submit(request), kChoices, "no error");
    for (int nth = 1;; ++nth) {
      CAPTURE(nth);
      Backend backend(files, names, SplitMode::kLayer);
      const FailingAllocation failure(nth);
      const auto tokens = read_choices(backend.engine.submit(request), kChoices, "out of memory");
      for (int i = 0; i < kChoices; ++i)
        CHECK((std::ranges::mismatch(tokens[i], expected[i]).in1 == tokens[i].end()));
      CHECK((tokens == expected || !backend.engine.failure().empty()));
      if (!FailingAllocation::has_failed()) break;
    }
  }
}

}  // namespace
}  // namespace tessera::test
