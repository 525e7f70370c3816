// Drives a runner through a script of steps, and prints its drafter's logits, which no route of the
// server shows. The script and the results are JSON; tests/models/drafts.py writes and reads them.
#include <iostream>
#include <nlohmann/json.hpp>
#include <vector>

#include "runtime/load.h"

namespace tessera {
namespace {

using nlohmann::json;
using Tokens = std::vector<Token>;

constexpr int kSlots = 2;
constexpr int kPagesPerSlot = 4;

std::unique_ptr<Runner> load(const json& script) {
  RunnerOptions options{.device = script.at("device"),
                        .kernels = script.at("kernels"),
                        .threads = 2,
                        .pool_tokens = kSlots * kPagesPerSlot * kPageTokens,
                        .slots = kSlots,
                        .step_tokens = kPagesPerSlot * kPageTokens,
                        .speculation = {.neural = true, .max_drafts = script.at("max_drafts")},
                        .warm_up = false};
  if (script.contains("head"))
    options.speculation.files = std::make_shared<ModelFiles>(script["head"].get<std::string>());
  return load_model(ModelFiles(script.at("model").get<std::string>()), options).runner;
}

// What a StepSpan points to.
struct SpanLists {
  Tokens tokens, guess;
  std::vector<int32_t> pages;
  std::vector<StateCheckpoint> checkpoints;

  explicit SpanLists(const json& span)
      : tokens(span.value("tokens", Tokens{})),
        guess(span.value("guess", Tokens{})),
        pages(span.at("pages").get<std::vector<int32_t>>()) {
    if (span.contains("checkpoint")) checkpoints.push_back({span["checkpoint"], 0});
  }
};

void launch(Runner& runner, const json& described) {
  std::vector<SpanLists> lists;
  lists.reserve(described.size());
  std::vector<StepSpan> spans;
  for (const json& span : described) {
    const SpanLists& own = lists.emplace_back(span);
    spans.push_back({.slot = span.at("slot"),
                     .position = span.at("position"),
                     .tokens = own.tokens,
                     .pages = own.pages,
                     .sample = span.at("sample"),
                     .keep_logits = span.at("sample"),
                     .window_pages = own.pages,
                     .checkpoints = own.checkpoints,
                     .drafts = span.value("drafts", 0),
                     .unverified = span.value("unverified", 0),
                     .phase = span.at("decode") ? Phase::kDecode : Phase::kPrefill,
                     .guess = own.guess});
  }
  runner.launch(spans);
}

json collect(Runner& runner) {
  const StepResult result = runner.collect();
  Tokens tokens;
  tokens.reserve(result.samples.size());
  for (const SampleResult& sample : result.samples) tokens.push_back(sample.token);
  return {{"tokens", tokens}, {"draft_logits", result.draft_logits}};
}

json run(const json& script) {
  const auto runner = load(script);
  const Sampling sampling{{.temperature = script.at("temperature"), .seed = script.at("seed")}};
  json results = json::array();
  for (const json& call : script.at("calls")) {
    const Tokens prompt = call.value("prompt", Tokens{});
    if (call.contains("start")) runner->start(call["start"], sampling, {prompt, prompt.size()});
    if (call.contains("restore")) runner->restore(call["restore"], 0);
    if (call.contains("launch")) launch(*runner, call["launch"]);
    if (call.contains("collect")) results.push_back(collect(*runner));
  }
  return results;
}

}  // namespace
}  // namespace tessera

int main() try {
  std::cout << tessera::run(nlohmann::json::parse(std::cin)) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
