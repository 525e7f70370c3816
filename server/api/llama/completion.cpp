// llama-server's /completion and /infill: the request.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/chat/content.h"
#include "server/api/chat/options.h"
#include "server/api/llama/llama.h"
#include "server/limits.h"

namespace tessera::llama {
namespace {

using Tokens = std::vector<Token>;

class PromptBuilder {
 public:
  explicit PromptBuilder(const ServedModel& model) : model_(model) {}

  void add(const std::string& text, EncodeOptions options) {
    const Tokens more = encode_prompt(text, options, model_);
    tokens.insert(tokens.end(), more.begin(), more.end());
    if (tokens.size() > worth_counting(model_.context()))
      throw prompt_too_long("prompt", model_.context());
  }

  // A text, or an array of texts and ids. Only a text that comes first gets a BOS.
  void add_mixed(const Field& field, EncodeOptions options) {
    if (!field) return;
    if (!field.json().is_array()) return add(field.text(), options);
    for (size_t i = 0; i < field.size(); ++i, options.add_special = false) {
      const Field part = field.at(i);
      if (part.json().is_number())
        tokens.push_back(static_cast<Token>(part.integer(0, model_.vocab() - 1, 0)));
      else
        add(part.text(), options);
    }
  }

  Tokens tokens;

 private:
  const ServedModel& model_;
};

Tokens read_prompt(const Field& field, const ServedModel& model) {
  const bool wrapped = field.json().is_object();
  if (wrapped) refuse_any_of(field, {"multimodal_data"});
  PromptBuilder prompt(model);
  prompt.add_mixed(wrapped ? field["prompt_string"] : field, {.add_special = true});
  return std::move(prompt.tokens);
}

// Other files, as Qwen2.5-Coder's report lays them out. Without its tokens, they are plain text.
Tokens read_other_files(const Field& files, const Infill& infill, const ServedModel& model) {
  constexpr EncodeOptions kText{.parse_special = false};
  PromptBuilder context(model);
  const auto add_heading = [&](std::optional<Token> marker, const std::string& name) {
    if (!marker) return context.add("\n\n", kText);
    context.tokens.push_back(*marker);
    context.add(name + '\n', kText);
  };
  if (!files || files.size() == 0) return {};
  if (infill.repository_marker()) add_heading(infill.repository_marker(), "project");
  for (size_t i = 0; i < files.size(); ++i) {
    add_heading(infill.file_marker(), text_or_empty(files.at(i)["filename"]));
    if (const Field name = files.at(i)["filename"]) name.text();
    context.add(files.at(i)["text"].text(), kText);
  }
  add_heading(infill.file_marker(), "file");
  return std::move(context.tokens);
}

Job read_settings(const Field& body, const ServedModel& model) {
  Job job = read_common_fields(body, model, {"n_probs"});
  refuse_any_of(body, {"tools", "messages", "image_data"});
  read_limits(body, model, job.request);
  Request& work = job.request.work;
  const auto alternatives = static_cast<int>(body["n_probs"].integer(0, kMaxTopLogprobs, 0));
  work.sampling.logprobs = alternatives > 0 ? alternatives : -1;
  job.request.prompt_field = "prompt";
  job.running_usage = true;
  if (const auto answer = read_answer_format(body)) constrain(work, {}, answer, {}, model);
  return job;
}

}  // namespace

Job read_completion(const Field& body, const ServedModel& model) {
  Job job = read_settings(body, model);
  Request& work = job.request.work;
  const Field field = body["prompt"];
  const Json& value = field.json();
  const bool several =
      value.is_array() && !value.empty() && std::ranges::none_of(value, &Json::is_number);
  const size_t count = several ? value.size() : 1;
  if (count * work.choices > kMaxChoices)
    field.refuse(fmt::format("and 'n' may ask for at most {} choices in all", kMaxChoices));
  int64_t echoed = 0;  // Each choice repeats its prompt.
  for (size_t i = 0; i < count; ++i) {
    work.prompts.push_back(read_prompt(several ? field.at(i) : field, model));
    echoed += std::ssize(work.prompts.back()) * work.choices;
    if (echoed > kMaxEchoedEntries)
      field.refuse(fmt::format("may hold at most {} tokens over all choices", kMaxEchoedEntries));
  }
  job.writer = make_writer(body, job.request, model);
  return job;
}

Job read_infill(const Field& body, const ServedModel& model) {
  if (!model.infill)
    refuse_unsupported(body["input_prefix"], "by a model without fill-in-the-middle tokens");
  const Infill& infill = *model.infill;
  Job job = read_settings(body, model);
  Request& work = job.request.work;
  if (work.choices > 1) refuse_unsupported(body["n"], "above 1 on this route");
  for (const char* const required : {"input_prefix", "input_suffix"}) body[required].json();
  PromptBuilder prefix(model), suffix(model);
  prefix.add_mixed(body["input_prefix"], {.parse_special = false});
  prefix.add_mixed(body["prompt"], {.parse_special = false, .continues = true});
  suffix.add_mixed(body["input_suffix"], {.parse_special = false});
  work.prompts.push_back(infill.prompt(prefix.tokens, suffix.tokens,
                                       read_other_files(body["input_extra"], infill, model)));
  if (!body["ignore_eos"].flag(false))
    work.stop_tokens.insert(work.stop_tokens.end(), infill.stop_tokens().begin(),
                            infill.stop_tokens().end());
  job.writer = make_writer(body, job.request, model);
  return job;
}

}  // namespace tessera::llama
