// OpenAI's /v1/chat/completions: the request.
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/chat/content.h"
#include "server/api/chat/conversation.h"
#include "server/api/chat/options.h"
#include "server/api/chat/prompt.h"
#include "server/api/chat/transcript.h"
#include "server/api/openai/chat_writer.h"
#include "server/api/openai/prediction.h"

namespace tessera {
namespace {

void read_function(const Field& function, Json& call) {
  function.object();
  call["function"]["name"] = text_or_empty(function["name"]);
  call["function"]["arguments"] = read_arguments(function["arguments"]);
}

Json read_tool_call(const Field& field) {
  Json call = field.object();
  call["type"] = "function";
  if (const Field custom = field["custom"]) {  // As on /v1/responses.
    call["function"] = {{"name", text_or_empty(custom["name"])},
                        {"arguments", {{"input", text_or_empty(custom["input"])}}}};
    return call;
  }
  read_function(field["function"], call);
  return call;
}

// The older `function_call` has no id. Its result, of the role "function", names the function.
Json read_function_call(const Field& function) {
  Json call = {{"id", text_or_empty(function["name"])}, {"type", "function"}};
  read_function(function, call);
  return call;
}

Json read_message(const Field& field, NonText policy, ChatImages& images) {
  field.object();
  const std::string& role =
      field["role"].one_of({"system", "developer", "user", "assistant", "tool", "function"});
  const bool is_result = role == "tool" || role == "function";
  const Field content = role == "assistant" && !field["content"] && field["refusal"]
                            ? field["refusal"]
                            : field["content"];
  Json message;
  message["role"] = role == "developer" ? "system" : is_result ? "tool" : role;
  message["content"] =
      is_result ? read_result(content, images) : read_content(content, policy, images);
  // What vLLM's and OpenRouter's clients call it.
  if (const Field other = field["reasoning"]; other && other.json().is_string())
    message["reasoning_content"] = other.text();
  for (const char* const key : {"name", "reasoning_content"})
    if (field[key]) message[key] = field[key].text();
  if (const Field id = field[role == "function" ? "name" : "tool_call_id"])
    message["tool_call_id"] = id.json().is_number() ? id.json() : Json(id.text());
  if (role != "assistant") return message;
  const Field calls = field["tool_calls"];
  for (size_t i = 0; calls && i < calls.size(); ++i)
    message["tool_calls"].push_back(read_tool_call(calls.at(i)));
  if (const Field call = field["function_call"]; call && !message.contains("tool_calls"))
    message["tool_calls"].push_back(read_function_call(call));
  return message;
}

Json read_messages(const Field& field, ChatImages& images) {
  if (field.size() == 0) field.refuse("must hold at least one message");
  // With no history, that is a slip which the client can mend.
  if (field.size() == 1 && is_from(field.at(0).object(), "user") &&
      !field.at(0).object().contains("content"))
    field.at(0)["content"].refuse("is required");
  Json messages = Json::array();
  for (size_t i = 0; i < field.size(); ++i)
    messages.push_back(read_message(field.at(i), non_text_policy(field, i), images));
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

Conversation read_conversation(const Field& body, const ServedModel& model) {
  refuse_any_of(body, {"system", "instructions"});
  Conversation conversation{.body = body, .images = ChatImages(model)};
  conversation.messages = read_messages(body["messages"], conversation.images);
  read_tools(body["tools"], conversation);
  read_tool_choice(body["tool_choice"], conversation);
  read_options(conversation);
  // Unasked, as in llama-server, unless the request needs a new turn.
  read_continuation(conversation, !conversation.dictates_answer());
  return conversation;
}

int read_alternatives(const Field& body) {
  const auto count = static_cast<int>(body["top_logprobs"].integer(0, kMaxTopLogprobs, 0));
  if (body["logprobs"].flag(false)) return count;
  if (count > 0) body["top_logprobs"].refuse("needs 'logprobs' to be true");
  return -1;
}

}  // namespace

std::string apply_template(const Field& body, const ServedModel& model) {
  return dump({{"prompt", write_prompt(read_conversation(body, model), model).text.str()}});
}

std::string count_chat_tokens(const Field& body, const ServedModel& model) {
  return dump({{"object", "response.input_tokens"},
               {"input_tokens", count_prompt_tokens(read_conversation(body, model), model)}});
}

Job read_chat(const Field& body, const ServedModel& model) {
  Job job = read_common_fields(body, model);
  read_limits(body, model, job.request);
  Request& work = job.request.work;
  work.sampling.logprobs = read_alternatives(body);
  pose(read_conversation(body, model), model, job.request);
  openai::read_prediction(body["prediction"], model, job.request);
  auto writer = make_chat_writer(body, model, work.sampling.logprobs);
  if (body["verbose"].flag(false))
    writer->add_verbose({{"prompt", model.tokenizer.decode(work.prompts.front())}});
  job.writer = std::move(writer);
  return job;
}

}  // namespace tessera
