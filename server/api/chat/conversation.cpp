#include "server/api/chat/conversation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "server/api/chat/prompt.h"
#include "server/api/chat/reasoning_budget.h"
#include "server/api/chat/transcript.h"
#include "server/api/common_fields.h"
#include "server/limits.h"

namespace tessera {
namespace {

// Every syntax writes a name unescaped.
const std::string& read_tool_name(const Field& field) {
  const std::string& name = field.text();
  const auto breaks_a_call = [](unsigned char c) {
    return c <= ' ' || std::string_view("\"\\<>{}").find(c) != std::string_view::npos;
  };
  if (name.empty() || name.size() > kMaxToolNameBytes || std::ranges::any_of(name, breaks_a_call))
    field.refuse(
        fmt::format("must be 1 to {} bytes without spaces, quotes, backslashes, braces "
                    "or angle brackets, not {}",
                    kMaxToolNameBytes, describe(field.json())));
  return name;
}

std::vector<const Tool*> callable_tools(const Conversation& conversation,
                                        const ReplySyntax& syntax) {
  const std::vector<std::string>& allowed = conversation.allowed_tools;
  std::vector<const Tool*> tools;
  if (conversation.choice == ToolChoice::kNone) return tools;
  for (const Tool& tool : conversation.tools)
    if (allowed.empty() || std::ranges::count(allowed, tool.name) > 0) tools.push_back(&tool);
  if (tools.empty() && conversation.choice == ToolChoice::kRequired)
    conversation.body["tool_choice"].refuse("asks for a call, but 'tools' offers no function");
  if (!tools.empty() && syntax.calls == nullptr)
    refuse_unsupported(conversation.body["tools"],
                       "by this model: its chat template has no known syntax for calls. "
                       "--chat-template-file can give it another");
  return tools;
}

bool is_one_token(std::string_view tag, const Tokenizer& tokenizer) {
  const auto is_tag = [&](Token token) { return tokenizer.bytes(token) == tag; };
  return !tag.empty() && std::ranges::any_of(tokenizer.encode(tag), is_tag);
}

ReplyFormat reply_format(const Conversation& conversation, std::span<const Tool* const> tools,
                         ReplySyntax syntax, ReplyStart start) {
  if (tools.empty()) syntax.calls = nullptr;
  const auto schemas = std::make_shared<Json>(Json::object());
  for (const Tool* tool : tools)
    (*schemas)[tool->name] = tool->parameters != nullptr ? *tool->parameters : Json();
  return {.syntax = syntax,
          .start = start,
          .tools = schemas,
          .parallel_calls = conversation.parallel_calls,
          .calls_after_text = !conversation.answer,
          .calls_in_reasoning = syntax.calls != nullptr && syntax.calls->may_end_reasoning,
          .unknown_tools = conversation.allowed_tools.empty()};
}

// A model that may call loose tools, or none, writes freely.
void constrain_if_asked(const Conversation& conversation, std::span<const Tool* const> tools,
                        const ServedModel& model, GenerationRequest& request) {
  const bool must_call = conversation.choice == ToolChoice::kRequired;
  if (!conversation.dictates_answer() && std::ranges::none_of(tools, &Tool::strict)) return;
  if (conversation.dictates_answer() && conversation.prefill &&
      !conversation.prefill->answer.empty())
    conversation.body[conversation.messages_field].refuse(
        "cannot end with the start of the answer when a format or a call is required");
  request.format.enforced = true;
  request.format.calls_in_reasoning = false;  // No rule binds the reasoning.
  ReplyRules rules{.syntax = request.format.syntax,
                   .start = request.format.start,
                   .must_call = must_call,
                   .parallel_calls = conversation.parallel_calls};
  std::vector<Field> sources;
  for (const Tool* tool : tools) {
    rules.tools.push_back({tool->name, tool->parameters, tool->strict});
    sources.push_back(tool->source);
  }
  constrain(request.work, std::move(rules), must_call ? std::nullopt : conversation.answer, sources,
            model);
}

}  // namespace

Tool read_tool(const Field& function, std::string_view schema_key) {
  Tool tool{.source = function,
            .name = read_tool_name(function["name"]),
            .strict = function["strict"].flag(false)};
  tool.definition["type"] = "function";
  Json& shown = tool.definition["function"];
  shown["name"] = tool.name;
  if (const Field description = function["description"]) shown["description"] = description.text();
  if (const Field schema = function[schema_key]) {
    tool.parameters = &schema.object();
    shown["parameters"] = *tool.parameters;
  }
  return tool;
}

void Conversation::add_tool(Tool tool) {
  if (tools.size() == kMaxTools)
    body["tools"].refuse(fmt::format("may hold at most {} tools", kMaxTools));
  if (std::ranges::count(tools, tool.name, &Tool::name) > 0)
    tool.source["name"].refuse(fmt::format("repeats the name {}", describe(tool.name)));
  tools.push_back(std::move(tool));
}

void Conversation::allow_tool(const Field& source, const std::string& name) {
  if (std::ranges::count(tools, name, &Tool::name) == 0)
    source.refuse(fmt::format("names {}, which is not a function in 'tools'", describe(name)));
  if (std::ranges::count(allowed_tools, name) == 0) allowed_tools.push_back(name);
}

void Conversation::require_tool(const Field& source, const std::string& name) {
  allow_tool(source, name);
  choice = ToolChoice::kRequired;
  parallel_calls = false;
}

void Conversation::read_tool_choice(const Field& word) {
  const std::string& mode = word.one_of({"none", "auto", "required"});
  choice = mode == "none"   ? ToolChoice::kNone
           : mode == "auto" ? ToolChoice::kAuto
                            : ToolChoice::kRequired;
}

void Conversation::read_effort(const Field& field) {
  if (!field) return;
  thinking = field.text() != "none";
  if (!*thinking) return;
  effort = field.text();
  if (std::ranges::count(kEfforts, effort) == 0)
    field.refuse(fmt::format("must be one of none, {}, not {}", fmt::join(kEfforts, ", "),
                             describe(effort)));
}

bool Conversation::continue_last_message() {
  if (messages.empty()) return false;
  const Json& last = messages.back();
  if (!is_from(last, "assistant") || last.contains("tool_calls")) return false;
  Prefill begun{.reasoning = last.value("reasoning_content", ""),
                .answer = last.value("content", "")};
  begun.in_reasoning = begun.answer.empty();
  if (!begun.reasoning.empty() || !begun.answer.empty()) prefill = std::move(begun);
  messages.erase(messages.size() - 1);
  if (messages.empty()) messages.push_back({{"role", "user"}, {"content", ""}});
  add_generation_prompt = true;
  return true;
}

size_t count_prompt_tokens(const Conversation& conversation, const ServedModel& model) {
  const Prompt prompt = write_prompt(conversation, model);
  try {
    return conversation.images.tokenize(prompt.text, prompt.images, kMaxTokenized).size();
  } catch (const TextTooLong&) {
    refuse_too_many_tokens(conversation.body[conversation.messages_field]);
  }
}

void pose(const Conversation& conversation, const ServedModel& model, GenerationRequest& request) {
  const Prompt prompt = write_prompt(conversation, model);
  const ReplySyntax& syntax = model.chat_template->reply_syntax();
  const std::vector<const Tool*> tools = callable_tools(conversation, syntax);
  request.prompt_field = conversation.messages_field;
  try {
    std::vector<Token> tokens =
        conversation.images.tokenize(prompt.text, prompt.images, worth_counting(model.context()));
    if (tokens.size() <= model.context())  // Otherwise it is about to be refused.
      request.work.images =
          conversation.images.open(tokens, prompt.images, request.work.cache_salt);
    request.work.prompts.push_back(std::move(tokens));
  } catch (const TextTooLong&) {
    throw prompt_too_long(request.prompt_field, model.context());
  } catch (const DamagedImages& damaged) {
    Conversation noted = conversation;
    noted.images.leave_out(damaged, noted.messages);
    return pose(noted, model, request);
  }
  const Json& last_role = conversation.messages.back().at("role");
  request.work.starts_turn = last_role == "user" || last_role == "system";  // See history.h.
  if (model.engine.limits().retention.needs_checkpoints())
    request.work.shared_prefix = count_preamble(conversation, model, request.work.prompts.back());
  request.format = reply_format(conversation, tools, syntax, prompt.start);
  constrain_if_asked(conversation, tools, model, request);
  request.format.continued = prompt.continued;
  // A grammar also accepts the tag spelled out, and the parser has to agree with it.
  request.format.marked_close =
      !request.format.enforced && is_one_token(syntax.reasoning_close, model.tokenizer);
  limit_reasoning(conversation.body, model.defaults, model.tokenizer, request);
}

}  // namespace tessera
