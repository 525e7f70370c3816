#include "server/conversation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "server/common_fields.h"
#include "server/limits.h"

namespace tessera {
namespace {

constexpr std::array<std::string_view, 6> kEfforts = {"minimal", "low",   "medium",
                                                      "high",    "xhigh", "max"};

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

// Nearest first, and of two as near the higher.
std::vector<std::string_view> other_efforts(std::string_view effort) {
  const ptrdiff_t at = std::ranges::find(kEfforts, effort) - kEfforts.begin();
  std::vector<std::string_view> others;
  for (ptrdiff_t distance = 1; distance < std::ssize(kEfforts); ++distance)
    for (const ptrdiff_t i : {at + distance, at - distance})
      if (0 <= i && i < std::ssize(kEfforts)) others.push_back(kEfforts[i]);
  return others;
}

class Renderer {
 public:
  // `model` must have a template.
  Renderer(const Conversation& conversation, const Json& messages, const ServedModel& model)
      : conversation_(conversation),
        messages_(messages),
        template_(model.chat_template.value()),
        defaults_(model.defaults) {
    for (const Tool& tool : conversation.tools) tools_.push_back(tool.definition);
  }

  // Clients cannot know which levels a template has: Qwen3.8's raises on "high".
  MarkedText render() const {
    const std::string& effort = conversation_.effort;
    if (effort.empty()) return render_at({});
    if (std::optional<MarkedText> prompt = try_at(effort)) return std::move(*prompt);
    MarkedText at_default = render_at({});  // If this raises too, the level was not at fault.
    for (const std::string_view other : other_efforts(effort))
      if (std::optional<MarkedText> prompt = try_at(other)) return std::move(*prompt);
    return at_default;
  }

 private:
  std::optional<MarkedText> try_at(std::string_view effort) const {
    try {
      return render_at(effort);
    } catch (const TemplateRaised&) {
      return std::nullopt;
    }
  }

  MarkedText render_at(std::string_view effort) const {
    Json variables = Json::object();
    if (const Field given = conversation_.body["chat_template_kwargs"]) variables = given.object();
    // What is set first stays: the client's variables, then its fields, then the server's.
    if (conversation_.thinking) variables.emplace("enable_thinking", *conversation_.thinking);
    if (!effort.empty()) variables.emplace("reasoning_effort", effort);
    if (conversation_.answer && conversation_.answer->schema != nullptr)
      variables.emplace("response_format",
                        Json(*conversation_.answer->schema));  // DeepSeek shows it.
    if (defaults_.thinking) variables.emplace("enable_thinking", *defaults_.thinking);
    const Json usual = parse_object(defaults_.template_variables);
    variables.insert(usual.begin(), usual.end());
    return template_.render({.messages = messages_,
                             .tools = tools_.empty() ? nullptr : &tools_,
                             .kwargs = &variables,
                             .add_generation_prompt = conversation_.add_generation_prompt});
  }

  const Conversation& conversation_;
  const Json& messages_;
  const ChatTemplate& template_;
  const RequestDefaults& defaults_;
  Json tools_ = Json::array();
};

// Sets `key` in each system message but the first message, and returns how many there are.
size_t edit_late_system_messages(Json& messages, const char* key, std::string_view value) {
  size_t count = 0;
  for (size_t i = 1; i < messages.size(); ++i)
    if (messages[i].at("role") == "system") {
      messages[i][key] = value;
      ++count;
    }
  return count;
}

// Qwen3.8's template raises on those, and some others leave them out in silence.
bool shows_late_system_messages(const Conversation& conversation, const ServedModel& model) {
  constexpr std::string_view kMark = "tessera-late-system";
  Json messages = conversation.messages;
  size_t missing = edit_late_system_messages(messages, "content", kMark);
  try {
    const MarkedText prompt = Renderer(conversation, messages, model).render();
    for (size_t at = 0; missing > 0; --missing, ++at)
      if (at = prompt.str().find(kMark, at); at == std::string::npos) return false;
    return true;
  } catch (const TemplateRaised&) {
    return false;
  }
}

// Agents send system messages within a conversation.
MarkedText render(const Conversation& conversation, const ServedModel& model) {
  const Json& given = conversation.messages;
  const auto is_system = [](const Json& message) { return message.at("role") == "system"; };
  if (std::none_of(given.begin() + 1, given.end(), is_system) ||
      shows_late_system_messages(conversation, model))
    return Renderer(conversation, given, model).render();
  Json messages = given;
  edit_late_system_messages(messages, "role", "user");
  return Renderer(conversation, messages, model).render();
}

// Some templates take such a call, and the others fail with words that do not name it.
std::string malformed_call_note(const Json& messages) {
  for (const Json& message : messages)
    for (const Json& call : message.value("tool_calls", Json::array()))
      if (const Json& function = call.at("function"); !function.at("arguments").is_object())
        return fmt::format(" (the arguments of an earlier call to {} are not a JSON object)",
                           describe(function.at("name")));
  return {};
}

struct Prompt {
  MarkedText text;
  ReplyStart start;
};

Prompt write_prompt(const Conversation& conversation, const ServedModel& model) {
  const std::string& field = conversation.messages_field;
  if (!model.chat_template)
    conversation.body[field].refuse(
        "needs a chat template, which this model lacks; use /v1/completions, or start the server "
        "with --chat-template-file");
  if (conversation.messages.empty()) conversation.body[field].refuse("must hold some text");
  MarkedText text;
  try {
    text = render(conversation, model);
  } catch (const TemplateError& error) {
    throw ApiError(400,
                   fmt::format("The model's chat template refused '{}': {}{}", field, error.what(),
                               malformed_call_note(conversation.messages)),
                   field);
  }
  const ReplySyntax& syntax = model.chat_template->reply_syntax();
  const ReplyStart start = reply_start(syntax, text.str());
  if (conversation.prefill.empty()) return {std::move(text), start};
  if (start == ReplyStart::kReasoning) text.append(syntax.reasoning_close);
  text.append(conversation.prefill, /*marked=*/true);
  return {std::move(text), ReplyStart::kAnswer};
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
          .calls_in_reasoning = syntax.calls != nullptr && syntax.calls->may_end_reasoning};
}

// A model that may call loose tools, or none, writes freely.
void constrain_if_asked(const Conversation& conversation, std::span<const Tool* const> tools,
                        const ServedModel& model, GenerationRequest& request) {
  const bool must_call = conversation.choice == ToolChoice::kRequired;
  if (!must_call && !conversation.answer && std::ranges::none_of(tools, &Tool::strict)) return;
  if (!conversation.prefill.empty() && (must_call || conversation.answer))
    conversation.body[conversation.messages_field].refuse(
        "cannot end with the start of the answer when a format or a call is required");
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

size_t count_prompt_tokens(const Conversation& conversation, const ServedModel& model) {
  try {
    return model.tokenizer.encode(write_prompt(conversation, model).text, kMaxTokenized).size();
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
    request.work.prompts.push_back(
        model.tokenizer.encode(prompt.text, worth_counting(model.context())));
  } catch (const TextTooLong&) {
    throw prompt_too_long(request.prompt_field, model.context());
  }
  const Json& last_role = conversation.messages.back().at("role");
  request.work.starts_turn = last_role == "user" || last_role == "system";  // See render().
  request.format = reply_format(conversation, tools, syntax, prompt.start);
  constrain_if_asked(conversation, tools, model, request);
}

}  // namespace tessera
