// Drafts through the engine and a real runner, with a drafter that knows the replies.
#include <doctest/doctest.h>

#include <random>

#include "runtime/load.h"
#include "scheduler/engine.h"
#include "tests/models/tiny_gemma4.h"

namespace tessera::test {
namespace {

using Tokens = std::vector<Token>;

constexpr int kReplyTokens = 150;  // Past a page's edge, a checkpoint and several windows.

// Continues the text that has the slot's token at its position, and errs one time in four.
class ScriptedDrafter final : public Drafter {
 public:
  explicit ScriptedDrafter(std::vector<Tokens> texts) : texts_(std::move(texts)) {}

  int max_drafts() const override { return 3; }

  void propose(Device& device, std::span<const int> slots, const PendingTokens& pending) override {
    std::vector<int32_t> memory(pending.bytes() / sizeof(int32_t));
    device.download(memory.data(), pending.data(), pending.bytes());
    device.synchronize();
    const PendingTokens known = pending.copy_at(memory.data());
    for (const int slot : slots) {
      const Tokens drafts = guess(*known.position(slot), *known.tokens(slot));
      device.upload(pending.drafts(slot), drafts.data(), sizeof(Token) * drafts.size());
    }
  }

 private:
  Tokens guess(size_t position, Token last) {
    Tokens drafts(max_drafts());
    for (const Tokens& text : texts_) {
      if (position >= text.size() || text[position] != last) continue;
      for (size_t i = 0; i < drafts.size() && position + 1 + i < text.size(); ++i)
        drafts[i] = text[position + 1 + i] ^ (random_() % 4 == 0 ? 1 : 0);
    }
    return drafts;
  }

  std::vector<Tokens> texts_;
  std::mt19937 random_{1};
};

struct Outputs {
  std::vector<Tokens> texts;  // Each prompt with its reply.
  std::vector<std::vector<float>> logprobs;
  EngineStats stats;
};

// The KV cache holds about two of the three sequences.
Outputs generate(const ModelFiles& files, RunnerOptions options, const Sampling& sampling) {
  options.threads = 1;
  options.pool_tokens = 512;
  options.slots = 3;
  options.step_tokens = 64;
  const LoadedModel model = load_model(files, options);
  Outputs out{.texts = {Tokens(5, 3), Tokens(70, 4), Tokens(61, 5)}, .logprobs = {{}, {}, {}}};
  Engine engine(*model.runner);
  Stream stream =
      engine.submit({.prompts = out.texts, .sampling = sampling, .max_tokens = kReplyTokens});
  while (!stream.done()) {
    for (const Update& update : stream.wait(std::chrono::seconds(1))) {
      if (!update.token) continue;
      out.texts[update.choice].push_back(update.token->token);
      out.logprobs[update.choice].push_back(update.token->logprob);
    }
  }
  out.stats = engine.stats();
  return out;
}

void check_drafts_change_nothing(const ModelFiles& files, RunnerOptions options) {
  const Sampling sampling{{.temperature = 1,
                           .top_k = 20,
                           .repeat_penalty = 3,
                           .repeat_last_n = 4,
                           .presence_penalty = 1,
                           .frequency_penalty = 0.5F,
                           .seed = 7,
                           .logprobs = 0}};
  const Outputs plain = generate(files, options, sampling);
  REQUIRE(plain.logprobs.back().size() == kReplyTokens);
  options.drafter = std::make_shared<ScriptedDrafter>(plain.texts);
  const Outputs drafted = generate(files, options, sampling);
  CHECK(drafted.texts == plain.texts);
  CHECK(drafted.logprobs == plain.logprobs);
  CHECK(drafted.stats.steps < plain.stats.steps * 2 / 3);
}

TEST_CASE("drafts save steps, and change no token and no logprob") {
  std::vector<std::string> machines = device_names();
  machines.emplace_back("cpu,cpu");
  for (const std::string& devices : machines) {
    CAPTURE(devices);
    const RunnerOptions options{.device = devices};
    check_drafts_change_nothing(TinyModel().save(), options);
    check_drafts_change_nothing(TinyGemma().save(), options);
  }
}

}  // namespace
}  // namespace tessera::test
