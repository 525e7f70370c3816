// OpenAI's /v1/chat/completions: the request.
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/chat/content.h"
#include "server/api/chat/conversation.h"
#include "server/api/common_fields.h"
#include "server/api/openai/chat_writer.h"

namespace tessera {
namespace {

Json read_tool_call(const Field& field) {
  Json call = field.object();
  call["type"] = "function";
  if (const Field custom = field["custom"]) {  // As on /v1/responses.
    call["function"] = {{"name", text_or_empty(custom["name"])},
                        {"arguments", {{"input", text_or_empty(custom["input"])}}}};
    return call;
  }
  const Field function = field["function"];
  function.object();
  call["function"]["name"] = text_or_empty(function["name"]);
  call["function"]["arguments"] = read_arguments(function["arguments"]);
  return call;
}

Json read_message(const Field& field, NonText policy) {
  const bool has_content = field.object().contains("content");  // Even if it is null.
  const std::string& role =
      field["role"].one_of({"system", "developer", "user", "assistant", "tool"});
  if (role == "user" && !has_content) field["content"].json();  // It is required.
  const Field content = role == "assistant" && !field["content"] && field["refusal"]
                            ? field["refusal"]
                            : field["content"];
  Json message;
  message["role"] = role == "developer" ? "system" : role;
  message["content"] = role == "tool" ? read_result(content) : read_content(content, policy);
  // What vLLM's and OpenRouter's clients call it.
  if (const Field other = field["reasoning"]; other && other.json().is_string())
    message["reasoning_content"] = other.text();
  for (const char* const key : {"name", "tool_call_id", "reasoning_content"})
    if (field[key]) message[key] = field[key].text();
  if (const Field calls = field["tool_calls"]; calls && role == "assistant")
    for (size_t i = 0; i < calls.size(); ++i)
      message["tool_calls"].push_back(read_tool_call(calls.at(i)));
  return message;
}

Json read_messages(const Field& field) {
  if (field.size() == 0) field.refuse("must hold at least one message");
  Json messages = Json::array();
  for (size_t i = 0; i < field.size(); ++i)
    messages.push_back(read_message(field.at(i), non_text_policy(field, i)));
  return messages;
}

// Tools that cannot be called are only shown to the template, so any will do.
void read_tools(const Field& tools, Conversation& conversation) {
  const Field choice = conversation.body["tool_choice"];
  const bool only_shown = choice && choice.json() == "none";
  for (size_t i = 0; tools && i < tools.size(); ++i) {
    const Field field = tools.at(i);
    if (only_shown) {
      conversation.tools.push_back({.source = field});
      conversation.tools.back().definition = field.json();
      continue;
    }
    if (field["type"]) field["type"].one_of({"function"});
    Tool tool = read_tool(field["function"], "parameters");
    tool.definition = field.json();  // The template sees what the client wrote.
    tool.definition.emplace("type", "function");
    conversation.add_tool(std::move(tool));
  }
}

void read_tool_choice(const Field& choice, Conversation& conversation) {
  if (!choice) return;
  if (!choice.json().is_object()) return conversation.read_tool_choice(choice);
  if (choice["type"].one_of({"function", "allowed_tools"}) == "function")
    return conversation.require_tool(choice, choice["function"]["name"].text());
  conversation.read_tool_choice(choice["allowed_tools"]["mode"]);
  const Field tools = choice["allowed_tools"]["tools"];
  if (tools.size() == 0) tools.refuse("must name at least one function");
  for (size_t i = 0; i < tools.size(); ++i)
    conversation.allow_tool(tools.at(i), tools.at(i)["function"]["name"].text());
}

// Unasked, as in llama-server, unless the request needs a new turn or asks for one.
void read_continuation(const Field& body, Conversation& conversation) {
  const Field asked = body["continue_final_message"];
  const bool new_turn = body["add_generation_prompt"].flag(false);
  if (!asked) {
    if (!new_turn && !conversation.dictates_answer()) conversation.continue_last_message();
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

Conversation read_conversation(const Field& body) {
  Conversation conversation{
      .body = body,
      .messages = read_messages(body["messages"]),
      .add_generation_prompt = body["add_generation_prompt"].flag(true),
      .parallel_calls = body["parallel_tool_calls"].flag(true),
      .answer = read_response_format(body),
  };
  read_tools(body["tools"], conversation);
  read_tool_choice(body["tool_choice"], conversation);
  conversation.read_effort(body["reasoning_effort"]);
  read_continuation(body, conversation);
  return conversation;
}

void refuse_what_cannot_be_done(const Field& body) {
  refuse_any_of(body, {"functions", "audio", "web_search_options"});
  if (const Field call = body["function_call"];
      call && call.json() != "none" && call.json() != "auto")
    refuse_unsupported(call, "with a function: use 'tools' and 'tool_choice'");
  for (const char* const name : {"echo", "add_special_tokens"})
    if (body[name].flag(false)) refuse_unsupported(body[name], "in a chat");
  const Field modalities = body["modalities"];
  if (modalities && modalities.array() != Json::array({"text"}))
    refuse_unsupported(modalities, R"(other than as ["text"])");
}

int read_alternatives(const Field& body) {
  const auto count = static_cast<int>(body["top_logprobs"].integer(0, kMaxTopLogprobs, 0));
  if (body["logprobs"].flag(false)) return count;
  if (count > 0) body["top_logprobs"].refuse("needs 'logprobs' to be true");
  return -1;
}

}  // namespace

Job read_chat(const Field& body, const ServedModel& model) {
  Job job = read_common_fields(body, model);
  refuse_what_cannot_be_done(body);
  Request& work = job.request.work;
  work.max_tokens =
      read_max_tokens(body["max_completion_tokens"], read_max_tokens(body["max_tokens"], model));
  work.sampling.logprobs = read_alternatives(body);
  pose(read_conversation(body), model, job.request);
  job.writer = make_chat_writer(body, model, work.sampling.logprobs);
  return job;
}

}  // namespace tessera
