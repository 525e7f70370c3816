// OpenAI's /v1/responses: the request, into which ResponseStore has put its whole history.
#include "server/api/openai/responses.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/chat/content.h"
#include "server/api/chat/conversation.h"
#include "server/api/chat/options.h"
#include "server/api/chat/transcript.h"

namespace tessera {
namespace {

using responses::ClientTools;

std::string flat_name(const std::string& group, const std::string& name) {
  return group.empty() || group.ends_with('_') ? group + name : group + "__" + name;
}

// The function that a call or a choice refers to.
std::string named_function(const Field& field) {
  return flat_name(text_or_empty(field["namespace"]), field["name"].text());
}

// The other types are the work of tools that a provider runs, or are sealed for it alone.
void read_item(const Field& item, NonText policy, Transcript& transcript, ChatImages& images) {
  item.object();
  const std::string type = item["type"] ? item["type"].text() : "message";
  const auto call_id = [&] { return text_or_empty(item["call_id"]); };
  if (type == "message") {
    const std::string& role = item["role"].one_of({"system", "developer", "user", "assistant"});
    transcript.add_text(role == "developer" ? "system" : role,
                        read_content(item["content"], policy, images));
  } else if (type == "reasoning") {
    const std::string full = read_content(item["content"], NonText::kSkipped, images);
    transcript.add_reasoning(full.empty() ? read_content(item["summary"], NonText::kSkipped, images)
                                          : full);
  } else if (type == "function_call") {
    transcript.add_call(call_id(), named_function(item), read_arguments(item["arguments"]));
  } else if (type == "custom_tool_call") {
    transcript.add_call(call_id(), named_function(item), {{"input", text_or_empty(item["input"])}});
  } else if (type.ends_with("_call") && item["call_id"]) {
    // One of OpenAI's own tools that the client runs, such as local_shell.
    transcript.add_call(call_id(), type.substr(0, type.rfind('_')),
                        read_arguments(item[item["operation"] ? "operation" : "action"]));
  } else if (type == "computer_call_output") {
    transcript.add_result(call_id(), read_content(item["output"], NonText::kInResult, images));
  } else if (type.ends_with("_output") && (item["call_id"] || item["output"])) {
    transcript.add_result(call_id(), read_result(item["output"], images));
  }
}

void read_input(const Field& body, Transcript& transcript, ChatImages& images) {
  if (const Field instructions = body["instructions"]; instructions && !instructions.text().empty())
    transcript.add_text("system", instructions.text());
  const Field input = body["input"];
  if (input.json().is_string()) return transcript.add_text("user", input.text());
  if (input.size() == 0) input.refuse("must hold at least one item");
  for (size_t i = 0; i < input.size(); ++i)
    read_item(input.at(i), non_text_policy(input, i), transcript, images);
}

// An item that the client calls completed has nothing left to continue.
bool may_be_unfinished(const Field& input) {
  return input.json().is_array() &&
         text_or_empty(input.at(input.size() - 1)["status"]) != "completed";
}

// A custom tool's grammar is shown to the model, and not enforced.
Tool read_custom_tool(const Field& field) {
  static const Json kSchema = Json::parse(
      R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"]})");
  Tool tool = read_tool(field, "parameters");
  tool.parameters = &kSchema;
  Json& shown = tool.definition["function"]["parameters"] = kSchema;
  if (const Field grammar = field["format"]["definition"])
    shown["properties"]["input"]["description"] = "Text in this grammar:\n" + grammar.text();
  return tool;
}

// The other types are tools that OpenAI runs, or that only its models know.
void read_tools(const Field& list, const std::string& group, Conversation& conversation,
                ClientTools& client_tools) {
  for (size_t i = 0; list && i < list.size(); ++i) {
    const Field field = list.at(i);
    const std::string& type = field["type"].text();
    if (type == "namespace")
      read_tools(field["tools"], read_tool(field, "parameters").name, conversation, client_tools);
    if (type != "function" && type != "custom") continue;
    Tool tool = type == "custom" ? read_custom_tool(field) : read_tool(field, "parameters");
    const std::string name = flat_name(group, tool.name);
    client_tools[name] = {.name = tool.name, .group = group, .custom = type == "custom"};
    tool.definition["function"]["name"] = tool.name = name;
    conversation.add_tool(std::move(tool));
  }
}

void read_tool_choice(const Field& choice, Conversation& conversation) {
  if (!choice) return;
  if (!choice.json().is_object()) return conversation.read_tool_choice(choice);
  if (choice["type"].one_of({"function", "custom", "allowed_tools"}) != "allowed_tools")
    return conversation.require_tool(choice, named_function(choice));
  conversation.read_tool_choice(choice["mode"]);
  const Field tools = choice["tools"];
  for (size_t i = 0; i < tools.size(); ++i)
    if (tools.at(i)["name"]) conversation.allow_tool(tools.at(i), named_function(tools.at(i)));
  if (conversation.allowed_tools.empty()) tools.refuse("must name at least one function");
}

void refuse_what_cannot_be_done(const Field& body) {
  for (const char* const name : {"conversation", "prompt"})
    if (body[name]) refuse_unsupported(body[name], "here: use 'previous_response_id' or 'input'");
  refuse_any_of(body, {"system"});
  refuse_logprobs(body);
}

Json repeated_settings(const Field& body, const RequestDefaults& defaults) {
  Json settings = Json::parse(R"({
    "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
    "reasoning": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": []})");
  settings["temperature"] = defaults.temperature;
  settings["top_p"] = defaults.top_p;
  for (auto& [name, value] : settings.get_ref<Json::object_t&>())
    if (body[name]) value = body[name].json();
  return settings;
}

}  // namespace

Job read_response(const Field& body, const ServedModel& model) {
  Job job = read_common_fields_for_one(body, model);
  refuse_what_cannot_be_done(body);
  read_limits(body, model, job.request);

  Conversation conversation{.body = body, .images = ChatImages(model), .messages_field = "input"};
  Transcript transcript(conversation.messages);
  read_input(body, transcript, conversation.images);
  ClientTools client_tools;
  read_tools(body["tools"], "", conversation, client_tools);
  read_tool_choice(body["tool_choice"], conversation);
  read_options(conversation);
  read_continuation(conversation,
                    may_be_unfinished(body["input"]) && !conversation.dictates_answer());

  pose(conversation, model, job.request);
  job.writer = responses::make_writer(repeated_settings(body, model.defaults),
                                      std::move(client_tools), model);
  return job;
}

}  // namespace tessera
