// The input is a request's body, for every route that takes one. It is refused with a 4xx in valid
// JSON, or becomes a job that the engine can take and whose reply can be worded.
#include <nlohmann/json.hpp>

#include "server/api/anthropic/anthropic.h"
#include "server/api/llama/llama.h"
#include "server/api/model_routes.h"
#include "server/api/openai/openai.h"
#include "tests/fuzz/fuzz.h"
#include "tests/text/tagged_vocabulary.h"
#include "text/chat/built_in_templates.h"

namespace tessera::fuzz {
namespace {

// Only its limits are read.
class IdleRunner final : public Runner {
 public:
  explicit IdleRunner(int vocab) { limits_.vocab = vocab; }

  const RunnerLimits& limits() const override { return limits_; }
  void start(int /*slot*/, const Sampling& /*sampling*/, KnownTokens /*known*/) override {}
  void restore(int /*slot*/, int /*checkpoint_slot*/) override {}
  void launch(std::span<const StepSpan> /*spans*/) override { require(false); }
  void sample_deferred(std::span<const DeferredSample> /*samples*/) override { require(false); }
  bool ready() const override { return false; }
  StepResult collect() override { return {}; }

 private:
  RunnerLimits limits_{.context = 2048,
                       .pages = 256,
                       .slots = 1,
                       .step_tokens = 64,
                       .busy_step_tokens = 64,
                       .depth = 2};
};

Tokenizer make_tokenizer() {
  Vocabulary vocabulary = tagged_vocabulary();
  vocabulary.infill = InfillTokens{1, 2, 3};
  return Tokenizer(std::move(vocabulary));
}

const ServedModel& model_for(size_t choice) {
  static const Tokenizer tokenizer = make_tokenizer();
  static IdleRunner runner(tokenizer.size());
  static Engine engine(runner);
  const auto serving = [](std::string_view source) {
    return ServedModel{"fuzzed", engine, tokenizer, ChatTemplate(source, tokenizer)};
  };
  static const ServedModel models[] = {
      serving(read_file("tests/text/templates/chatml_tools.jinja")),
      serving(read_file("tests/text/templates/tagged_turns.jinja")),
      serving(read_file("tests/text/templates/headers.jinja")), serving(kDeepSeek4Template)};
  return models[choice % std::size(models)];
}

void check(const Job& job, const ServedModel& model) {
  const Request& work = job.request.work;
  require(!work.prompts.empty() && work.choices >= 1 && work.max_tokens >= 0);
  const auto known = [&](Token token) { return token >= 0 && token < model.vocab(); };
  for (const std::vector<Token>& prompt : work.prompts) require(std::ranges::all_of(prompt, known));
  for (const auto& [token, bias] : work.sampling.bias) require(known(token));
  require(work.sampling.logprobs <= kMaxTopLogprobs);
  if (work.score_prompt) return;  // Its reply needs the scores.

  const Delta reply{.first = true, .parts = {{.text = "Hi"}}, .ending = Ending::kLength};
  if (!job.stream) return require(Json::accept(job.writer->whole({reply}, {})));
  job.writer->opening_events({});
  require(job.writer->events(reply).ends_with("\n\n"));
  const std::string closing = job.writer->closing_events({});
  require(closing.empty() || closing.ends_with("\n\n"));
}

template <typename Action>
void unless_refused(const Action& action) {
  try {
    action();
  } catch (const ApiError& error) {
    require(error.status() >= 400 && error.status() < 500);
    require(Json::accept(openai::error_body(error)));
  }
}

}  // namespace

void test_one(std::string_view input) {
  const ServedModel& model = model_for(input.size());
  unless_refused([&] {
    const Json json = parse_object(input);
    const Field body = Field::of(json);
    for (const auto read : {read_chat, read_completion, read_response, anthropic::read_message,
                            llama::read_completion, llama::read_infill})
      unless_refused([&] { check(read(body, model), model); });
    for (const auto answer : {anthropic::count_tokens, tokenize, detokenize, apply_template})
      unless_refused([&] { require(Json::accept(answer(body, model))); });
  });
}

}  // namespace tessera::fuzz
