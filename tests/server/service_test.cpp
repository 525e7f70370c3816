// The service over a scripted model, for the states that a real one cannot be put into at will.
#include "server/service.h"
#include "tests/server/one_model.h"

#include <doctest/doctest.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <deque>
#include <future>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "server/limits.h"

namespace tessera {
namespace {

// A line for each of thousands of requests would bury this program's failures.
[[maybe_unused]] const bool kQuiet = (spdlog::set_level(spdlog::level::warn), true);

constexpr Token kA = 0;
constexpr Token kB = 1;
constexpr Token kEnd = 2;
constexpr Token kDeviceFails = -1;
constexpr Token kNotFinite = -2;

// Control tokens, but for the last three.
const std::vector<std::string> kTags = {"<|channel>",   "<channel|>", "<|tool_call>",
                                        "<tool_call|>", "<|\"|>",     "<|image>",
                                        "thought",      "call:f{s:",  "}"};

// Every sequence gets the script's tokens in turn, and then its last one for ever.
class ScriptedRunner final : public Runner {
 public:
  explicit ScriptedRunner(std::vector<Token> script) : script_(std::move(script)) {}

  std::atomic<bool> stalled = false;

  const RunnerLimits& limits() const override { return limits_; }
  void start(int /*slot*/, const Sampling& /*sampling*/, KnownTokens known) override {
    next_ = known.all.size() - known.prompt_length;
  }
  void launch(std::span<const StepSpan> spans) override {
    StepResult& result = ring_.emplace_back();
    if (!spans.front().sample) return;
    const Token token = script_[std::min(next_++, script_.size() - 1)];
    result.samples.push_back({.token = token, .finite = token != kNotFinite});
  }
  void restore(int /*slot*/, int /*checkpoint_slot*/) override {
    throw std::logic_error("it has no state");
  }
  void sample_deferred(std::span<const DeferredSample> /*samples*/) override {
    throw std::logic_error("it takes no constraints");
  }
  bool ready() const override { return true; }
  StepResult collect() override {
    stalled.wait(true);
    StepResult result = std::move(ring_.front());
    ring_.pop_front();
    if (!result.samples.empty() && result.samples.front().token == kDeviceFails)
      throw std::runtime_error("the card fell off the bus");
    return result;
  }

 private:
  RunnerLimits limits_{.vocab = kEnd + 1 + static_cast<int>(kTags.size()),
                       .context = 64,
                       .pages = 1,
                       .slots = 1,
                       .step_tokens = 64,
                       .busy_step_tokens = 64,
                       .depth = 2};
  std::vector<Token> script_;
  size_t next_ = 0;
  std::deque<StepResult> ring_;
};

class FakeRequest final : public HttpRequest {
 public:
  FakeRequest(std::string path, std::string body)
      : method_(body.empty() ? "GET" : "POST"), path_(std::move(path)), body_(std::move(body)) {}

  std::string host;

  const std::string& method() const override { return method_; }
  const std::string& path() const override { return path_; }
  std::string header(const std::string& name) const override { return name == "Host" ? host : ""; }
  std::string read_body() override { return body_; }
  std::function<bool()> departure_test() const override {
    return [] { return false; };
  }

 private:
  std::string method_, path_, body_;
};

Tokenizer small_tokenizer() {
  Vocabulary vocabulary{.alphabet = Alphabet::Characters,
                        .tokens = {"a", "b", "<end>"},
                        .added = {{.id = kEnd, .control = true}},
                        .eos = kEnd};
  for (const std::string& tag : kTags) {
    const auto id = static_cast<Token>(vocabulary.tokens.size());
    vocabulary.added.push_back({.id = id, .control = tag.starts_with('<')});
    vocabulary.tokens.push_back(tag);
  }
  vocabulary.scores.resize(vocabulary.tokens.size());
  return Tokenizer(vocabulary);
}

struct Fixture {
  explicit Fixture(std::vector<Token> script, bool loaded = true) : runner(std::move(script)) {
    if (loaded) service.serve(models);
  }

  HttpResponse call(const std::string& path, const std::string& body = "") {
    FakeRequest request(path, body);
    return service.handle(request);
  }

  ScriptedRunner runner;
  Engine engine{runner};
  Tokenizer tokenizer = small_tokenizer();
  ServedModel model{"scripted", engine, tokenizer,
                    ChatTemplate("a{# <|tool_call> <channel|> #}", tokenizer)};
  OneModel models{model};
  Service service{ServiceOptions()};
};

const std::string kCompletions = "/v1/completions";
const std::string kWhole = R"({"prompt":[0]})";
const std::string kStreamed = R"({"prompt":[0],"stream":true})";

std::string read_stream(const HttpResponse& response) {
  std::string sent;
  response.stream([&sent](std::string_view bytes) {
    sent += bytes;
    return true;
  });
  return sent;
}

bool contains(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

TEST_CASE("all but /metrics is 503 until the model has loaded") {
  Fixture f({kA}, false);
  CHECK(f.call("/health").status == 503);
  CHECK(f.call("/v1/models").status == 503);
  CHECK(f.call(kCompletions, kWhole).status == 503);
  CHECK(f.call("/metrics").status == 200);
  f.service.serve(f.models);
  CHECK(f.call("/health").body == R"({"status":"ok"})");
}

TEST_CASE("a server is exposed beyond loopback, unless it has a key") {
  const auto is_exposed = [](const char* address, const std::vector<std::string>& keys) {
    Service service({.keys = ApiKeys(keys)});
    service.on_listening(address);
    return service.is_exposed();
  };
  for (const char* const address : {"127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1"})
    CHECK_FALSE(is_exposed(address, {}));
  for (const char* const address : {"0.0.0.0", "::", "192.0.2.127", "::ffff:192.0.2.1", "::10"}) {
    CHECK(is_exposed(address, {}));
    CHECK_FALSE(is_exposed(address, {"key"}));
  }
}

TEST_CASE("beyond loopback, Host matters only once names are listed") {
  const auto status = [](const std::vector<std::string>& names, const char* host) {
    Service service({.hosts = AllowedHosts(names)});
    service.on_listening("0.0.0.0");
    FakeRequest request("/metrics", "");
    request.host = host;
    return service.handle(request).status;
  };
  CHECK(status({}, "gpu.example") == 200);
  CHECK(status({"localhost"}, "gpu.example") == 403);
  CHECK(status({"localhost"}, "192.0.2.1:8080") == 200);
  CHECK(status({"gpu.example"}, "gpu.example") == 200);
}

TEST_CASE("a device's failure ends the stream with an error, and turns /health red") {
  Fixture f({kA, kB, kDeviceFails});
  const std::string sent = read_stream(f.call(kCompletions, kStreamed));
  CHECK(contains(sent, R"(data: {"error":{"message":"Generation failed)"));
  CHECK_FALSE(contains(sent, "[DONE]"));
  const HttpResponse health = f.call("/health");
  CHECK(health.status == 503);
  CHECK(contains(health.body, "the card fell off the bus"));
  CHECK(f.call(kCompletions, kWhole).status == 503);
}

TEST_CASE("logits that are not finite fail their request alone") {
  Fixture f({kA, kNotFinite});
  CHECK(f.call(kCompletions, kWhole).status == 500);
  CHECK(f.call("/health").status == 200);
  CHECK(f.call(kCompletions, R"({"prompt":[0],"max_tokens":1})").status == 200);
}

TEST_CASE("draining refuses new generations and waits for the others") {
  Fixture f({kA, kEnd});
  std::optional<HttpResponse> running = f.call(kCompletions, kStreamed);
  std::atomic<bool> sent = false;
  std::future<bool> drained = std::async(std::launch::async, [&] {
    return f.service.drain(Clock::now() + std::chrono::hours(1)) && sent.load();
  });
  while (f.call("/health").status == 200) std::this_thread::yield();
  CHECK(f.call(kCompletions, kWhole).status == 503);
  CHECK(read_stream(*running).ends_with("data: [DONE]\n\n"));
  sent = true;
  running.reset();
  CHECK(drained.get());
}

TEST_CASE("a full queue gives 429, and /health still answers") {
  Fixture f({kEnd});
  std::vector<HttpResponse> unread(kMaxGenerations);
  for (HttpResponse& response : unread) response = f.call(kCompletions, kStreamed);
  CHECK(unread.back().status == 200);
  const HttpResponse refused = f.call(kCompletions, kWhole);
  CHECK(refused.status == 429);
  CHECK(refused.headers.at(0).first == "Retry-After");
  CHECK(f.call("/health").status == 200);
  unread.pop_back();
  CHECK(f.call(kCompletions, kWhole).status == 200);
}

TEST_CASE("the end token is billed, and scored in a completion but not in a chat") {
  Fixture f({kA, kB, kEnd});
  const Json completion = Json::parse(f.call(kCompletions, R"({"prompt":[0],"logprobs":0})").body);
  CHECK(completion["choices"][0]["text"] == "ab");
  CHECK(completion["choices"][0]["logprobs"]["tokens"] == Json({"a", "b", "<end>"}));
  const std::string chat_body = R"({"messages":[{"role":"user","content":""}],"logprobs":true})";
  const Json chat = Json::parse(f.call("/v1/chat/completions", chat_body).body);
  CHECK(chat["choices"][0]["logprobs"]["content"].size() == 2);
  CHECK(chat["usage"]["completion_tokens"] == 3);
}

TEST_CASE("tokens that the engine ran on to after a stop string are not billed") {
  Fixture f({kA, kB, kA});
  const Json reply = Json::parse(f.call(kCompletions, R"({"prompt":[0],"stop":"b"})").body);
  CHECK(reply["choices"][0]["text"] == "a");
  CHECK(reply["usage"]["completion_tokens"] == 2);
}

TEST_CASE("a syntax's control tokens reach the parser, and no others reach the client") {
  const std::string reply =
      "<|channel>thoughta<channel|>b<|image><|tool_call>call:f{s:<|\"|>a<|\"|>}<tool_call|><end>";
  Fixture f(small_tokenizer().encode(reply));
  const Json whole = Json::parse(f.call("/v1/chat/completions", R"({
      "messages": [{"role": "user", "content": ""}], "tools": [{"function": {"name": "f"}}]})")
                                     .body);
  const Json& message = whole["choices"][0]["message"];
  CHECK(message["reasoning_content"] == "a");
  CHECK(message["content"] == "b");
  CHECK(message["tool_calls"][0]["function"]["arguments"] == R"({"s":"a"})");
  CHECK(whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3);
}

TEST_CASE("a stream that has nothing to say keeps alive") {
  Fixture f({kA, kEnd});
  f.runner.stalled = true;
  std::string sent;
  f.call(kCompletions, kStreamed).stream([&](std::string_view bytes) {
    sent += bytes;
    f.runner.stalled = sent.empty();
    f.runner.stalled.notify_all();
    return true;
  });
  CHECK(sent.starts_with(": keep-alive\n\n"));
  CHECK(sent.ends_with("data: [DONE]\n\n"));
}

TEST_CASE("a waiting message has pings, which are events") {
  Fixture f({kA, kEnd});
  f.runner.stalled = true;
  std::vector<std::string> sent;
  f.call("/v1/messages",
         R"({"messages":[{"role":"user","content":""}],"max_tokens":4,"stream":true})")
      .stream([&](std::string_view bytes) {
        sent.emplace_back(bytes);
        f.runner.stalled = sent.size() < 2;
        f.runner.stalled.notify_all();
        return true;
      });
  CHECK(sent.at(1) == "event: ping\ndata: {\"type\":\"ping\"}\n\n");
}

TEST_CASE("each dialect has its own event for a failure") {
  Fixture f({kA, kNotFinite});
  CHECK(contains(read_stream(f.call("/v1/responses", R"({"input":"","stream":true})")),
                 "event: response.failed\n"));
  const std::string messages =
      R"({"messages":[{"role":"user","content":""}],"max_tokens":9,"stream":true})";
  CHECK(contains(read_stream(f.call("/v1/messages", messages)),
                 "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"api_error\""));
}

TEST_CASE("a body keeps its keys' order, and the last of a repeated key") {
  CHECK(dump(parse_object(R"({"z":1,"a":[{"y":2,"b":null}],"z":3})")) ==
        R"({"z":3,"a":[{"y":2,"b":null}]})");
}

TEST_CASE("a body may nest as deep as the limit, and no deeper") {
  const auto nested = [](size_t depth) {
    return R"({"a":)" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  CHECK_NOTHROW(parse_object(nested(kMaxJsonDepth)));
  CHECK_THROWS_AS(parse_object(nested(kMaxJsonDepth + 1)), ApiError);
}

}  // namespace
}  // namespace tessera
