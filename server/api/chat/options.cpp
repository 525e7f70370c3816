#include "server/api/chat/options.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/chat/content.h"

namespace tessera {
namespace {

void refuse_what_no_chat_can_do(const Field& body) {
  refuse_any_of(body, {"functions", "audio", "web_search_options", "mcp_servers", "container",
                       "previous_response_id", "suffix"});
  if (const Field call = body["function_call"];
      call && call.json() != "none" && call.json() != "auto")
    refuse_unsupported(call, "with a function: use 'tools' and 'tool_choice'");
  for (const char* const name : {"echo", "add_special_tokens", "background"})
    if (body[name].flag(false)) refuse_unsupported(body[name], "in a chat");
  if (body["best_of"].integer(1, INT64_MAX, 1) > body["n"].integer(1, INT64_MAX, 1))
    refuse_unsupported(body["best_of"], "above 'n'");
  const Field modalities = body["modalities"];
  if (modalities && modalities.array() != Json::array({"text"}))
    refuse_unsupported(modalities, R"(other than as ["text"])");
}

// `thinking` is Anthropic's object, or a flag.
void read_thinking(const Field& body, Conversation& conversation) {
  if (const Field thinking = body["thinking"]) {
    const bool on = thinking.json().is_object() ? text_or_empty(thinking["type"]) != "disabled"
                                                : thinking.flag(true);
    conversation.thinking = on;
    if (!on) return;
  }
  // Anthropic's effort does not turn thinking on.
  if (conversation.thinking.value_or(true))
    conversation.read_effort(body["output_config"]["effort"]);
  conversation.read_effort(body["reasoning"]["effort"]);
  conversation.read_effort(body["reasoning_effort"]);
}

}  // namespace

void read_limits(const Field& body, const ServedModel& model, GenerationRequest& request,
                 int default_max_tokens) {
  int& max_tokens = request.work.max_tokens;
  max_tokens = read_max_tokens(body["max_tokens"], model, default_max_tokens);
  for (const char* const name : {"max_completion_tokens", "max_output_tokens"})
    max_tokens = read_max_tokens(body[name], max_tokens);
  if (const Field asked = body["n_predict"]; asked && asked.json() != -1)
    max_tokens = read_max_tokens(asked);
  for (std::string& stop : read_stop_strings(body["stop_sequences"]))
    request.stop_strings.push_back(std::move(stop));
}

void read_options(Conversation& conversation) {
  const Field& body = conversation.body;
  refuse_what_no_chat_can_do(body);
  read_thinking(body, conversation);
  conversation.answer = read_answer_format(body);
  if (!body["parallel_tool_calls"].flag(true)) conversation.parallel_calls = false;
}

void read_continuation(Conversation& conversation, bool by_default) {
  const Field asked = conversation.body["continue_final_message"];
  const Field generation_prompt = conversation.body["add_generation_prompt"];
  conversation.add_generation_prompt = generation_prompt.flag(true);
  const bool new_turn = generation_prompt.flag(false);
  if (!asked) {
    if (by_default && !new_turn) conversation.continue_last_message();
    return;
  }
  const bool names_part = asked.json().is_string();
  if (!names_part && !asked.flag(false)) return;
  if (new_turn) asked.refuse("cannot be combined with an 'add_generation_prompt' of true");
  if (!conversation.continue_last_message())
    refuse_unsupported(asked, "unless the last message is the assistant's, and has no calls");
  if (!names_part) return;
  Prefill prefill = conversation.prefill.value_or(Prefill{});
  prefill.in_reasoning = asked.one_of({"content", "reasoning_content"}) != "content";
  if (prefill.in_reasoning) prefill.answer.clear();
  conversation.prefill = std::move(prefill);
}

void refuse_logprobs(const Field& body) {
  constexpr std::string_view kAdvice = "here: use /v1/chat/completions";
  if (const Field logprobs = body["logprobs"]; logprobs && logprobs.json() != false)
    refuse_unsupported(logprobs, kAdvice);
  if (body["top_logprobs"].integer(0, kMaxTopLogprobs, 0) > 0)
    refuse_unsupported(body["top_logprobs"], kAdvice);
  const Field include = body["include"];
  for (size_t i = 0; include && i < include.size(); ++i)
    if (include.at(i).text() == "message.output_text.logprobs")
      refuse_unsupported(include.at(i), kAdvice);
}

}  // namespace tessera
