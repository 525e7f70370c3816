#include "text/chat/chat_template.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/chat/built_in_templates.h"
#include "text/chat/harmony_chat.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/print.h"
#include "text/jinja/unknown_names.h"
#include "text/reply/sample_call.h"
#include "text/reply/white_space.h"
#include "text/streaming.h"

namespace tessera {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;
using nlohmann::json;
using nlohmann::ordered_json;

// Some templates build a control token around the role: '<|' + role + '|>'. These may complete it.
constexpr std::string_view kRoles[] = {"system", "developer", "user",   "assistant",
                                       "tool",   "function",  "ipython"};

Value client_text(std::string_view text) { return Value(MarkedText(to_valid_utf8(text), true)); }

Value client_value(const ordered_json& source, int depth = 0) {
  const jinja::Level level(depth, jinja::kMaxNesting);
  if (source.is_string()) return client_text(source.get_ref<const std::string&>());
  if (source.is_boolean()) return Value(source.get<bool>());
  if (source.is_binary())
    return Value::long_integer({source.get_binary().begin(), source.get_binary().end()});
  if (source.is_number_unsigned() && source.get<uint64_t>() > INT64_MAX)
    return Value::long_integer(source.dump());
  if (source.is_number_integer()) return Value(source.get<int64_t>());
  if (source.is_number_float()) return Value(source.get<double>());
  if (source.is_array()) {
    List items;
    for (const ordered_json& item : source) items.push_back(client_value(item, depth));
    return Value(std::move(items));
  }
  if (!source.is_object()) return Value::none();
  Dict entries;
  for (const auto& [key, item] : source.get_ref<const ordered_json::object_t&>())
    entries.emplace_back(client_text(key), client_value(item, depth));
  return Value(std::move(entries));
}

// Clients and templates know a message's reasoning under several names.
void alias_reasoning(Dict& fields) {
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    const Value* found = jinja::find(fields, name);
    if (found == nullptr) continue;
    const Value reasoning = *found;
    if (jinja::find(fields, "thinking") == nullptr)
      fields.emplace(fields.begin(), "thinking", reasoning);
    return jinja::assign(fields, Value("reasoning_content"), reasoning);
  }
}

MarkedText json_text(const ordered_json& value) { return jinja::to_json(client_value(value), {}); }

void write_arguments(const ordered_json& arguments, ArgumentForm form, MarkedText& text) {
  if (form == ArgumentForm::kJson) return text.append(json_text(arguments));
  text.append("(");
  std::string_view comma;
  for (const auto& [key, value] : arguments.items()) {
    text.append(std::exchange(comma, ", "));
    text.append(to_valid_utf8(key) + "=", Mark::kClient);
    if (value.is_boolean() || value.is_null())
      text.append(value.is_null() ? "None" : value.get<bool>() ? "True" : "False");
    else
      text.append(json_text(value));
  }
  text.append(")");
}

// A message's text and then its calls, as the model wrote them. They are in JSON or Python.
Value text_with_calls(const ordered_json& message, const CallSyntax& syntax) try {
  const ordered_json content = message.value("content", ordered_json());
  MarkedText text(content.is_null() ? "" : to_valid_utf8(content.get<std::string>()), true);
  std::string_view before = syntax.before_calls;
  for (const ordered_json& call : message.at("tool_calls")) {
    const ordered_json& function = call.at("function");
    text.append(std::exchange(before, syntax.between_calls));
    text.append(syntax.before_name);
    text.append(to_valid_utf8(function.at("name").get<std::string>()), Mark::kClient);
    text.append(syntax.after_name);
    write_arguments(function.at("arguments"), syntax.form, text);
    text.append(syntax.after_arguments);
  }
  text.append(syntax.after_calls);
  return Value(std::move(text));
} catch (const ordered_json::exception&) {
  throw TemplateError("a message with calls has a field missing, or of the wrong type");
}

size_t count_calls(const ordered_json& message) {
  return message.contains("tool_calls") ? message["tool_calls"].size() : 0;
}

// A tool's result, which with images is a list of parts.
Value quoted(const Value& value, const TemplateTags& tags) {
  if (value.is(jinja::Kind::String)) return Value(tags.quote(value.str()));
  if (!value.is(jinja::Kind::List)) return value;
  List parts = value.list();
  for (Value& part : parts) {
    if (!part.is(jinja::Kind::Dict)) continue;
    Dict fields = part.dict();
    for (auto& [key, field] : fields) field = quoted(field, tags);
    part = Value(std::move(fields));
  }
  return Value(std::move(parts));
}

// Prepared as transformers does it. Templates cope better with a missing field than a null one.
// Calls are written into the text in `calls_in_text`, unless that is null.
Value message_value(const ordered_json& message, const TemplateTags& tags,
                    const CallSyntax* calls_in_text) {
  if (!message.is_object()) throw TemplateError("a message is not an object");
  Dict fields = client_value(message).dict();
  std::erase_if(fields, [](const auto& field) { return field.second.is_absent(); });
  alias_reasoning(fields);
  const Value* role = jinja::find(fields, "role");
  const bool is_result = role != nullptr && *role == Value("tool");
  for (auto& [key, value] : fields) {
    if (key.str() == "role" && value.is(jinja::Kind::String) &&
        std::ranges::count(kRoles, value.str()) > 0)
      value = Value(value.str());
    else if (is_result)
      value = quoted(value, tags);
  }
  if (calls_in_text != nullptr && count_calls(message) > 0) {
    jinja::assign(fields, Value("content"), text_with_calls(message, *calls_in_text));
    std::erase_if(fields, [](const auto& field) { return field.first.str() == "tool_calls"; });
  }
  return Value(std::move(fields));
}

Dict variables_of(const Chat& chat, const Tokenizer& tokenizer, const TemplateTags& tags,
                  const CallSyntax* calls_in_text = nullptr) {
  List messages;
  for (const ordered_json& message : chat.messages)
    messages.push_back(message_value(message, tags, calls_in_text));
  Dict variables{
      {Value("messages"), Value(std::move(messages))},
      {Value("tools"), chat.tools != nullptr ? client_value(*chat.tools) : Value::none()},
      {Value("add_generation_prompt"), Value(chat.add_generation_prompt)},
  };
  const auto spelling = [&](std::optional<Token> token) {
    return token ? Value(to_valid_utf8(tokenizer.bytes(*token))) : Value();
  };
  variables.emplace_back("bos_token", spelling(tokenizer.bos()));
  variables.emplace_back("eos_token", spelling(tokenizer.eos()));
  if (chat.kwargs != nullptr && !chat.kwargs->is_null()) {
    const Value kwargs = client_value(*chat.kwargs);
    variables.insert(variables.end(), kwargs.dict().begin(), kwargs.dict().end());
  }
  variables.emplace_back("documents", Value::none());
  return variables;
}

// They end the system message, which is added if there is none.
ordered_json with_instructions(ordered_json messages, const std::string& instructions) {
  if (!messages.empty() && messages[0].is_object() &&
      messages[0].value("role", ordered_json()) == "system" && messages[0]["content"].is_string())
    messages[0]["content"].get_ref<std::string&>() += "\n\n" + instructions;
  else
    messages.insert(messages.begin(), ordered_json{{"role", "system"}, {"content", instructions}});
  return messages;
}

std::shared_ptr<const jinja::Program> compile(std::string_view source) {
  return std::make_shared<jinja::Program>(jinja::parse(source));
}

// What the template prints between two results of tools. Empty if it shows none.
std::string between_results(const jinja::Program& program, const Tokenizer& tokenizer) {
  static const ordered_json kTools = ordered_json::parse(R"([{"type": "function", "function": {
    "name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}}])");
  static const ordered_json kMessages = ordered_json::parse(R"([
    {"role": "user", "content": "q"},
    {"role": "assistant", "content": "", "tool_calls": [
      {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}]},
    {"role": "tool", "tool_call_id": "call00001", "name": "f", "content": "tessera-result"},
    {"role": "tool", "tool_call_id": "call00001", "name": "f", "content": "tessera-result"}])");
  constexpr std::string_view kResult = "tessera-result";
  try {
    const std::string prompt =
        jinja::render(program, variables_of({kMessages, &kTools}, tokenizer, {})).str();
    const size_t first = prompt.find(kResult);
    if (first == std::string::npos) return {};
    return prompt.substr(first, prompt.find(kResult, first + 1) - first);
  } catch (const TemplateError&) {
    return {};
  }
}

ordered_json in_parts(ordered_json messages) {
  for (ordered_json& message : messages)
    if (message.contains("content") && message["content"].is_string())
      message["content"] = ordered_json::array({{{"type", "text"}, {"text", message["content"]}}});
  return messages;
}

// Some vision models' templates loop over a message's parts, and so pass over a string.
bool takes_only_parts(const jinja::Program& program, const Tokenizer& tokenizer) {
  constexpr std::string_view kText = "tessera-text";
  const auto shows = [&](const ordered_json& messages) {
    try {
      return jinja::render(program, variables_of({messages}, tokenizer, {})).str().find(kText) !=
             std::string::npos;
    } catch (const TemplateError&) {
      return false;
    }
  };
  const ordered_json messages = ordered_json::array({{{"role", "user"}, {"content", kText}}});
  return !shows(messages) && shows(in_parts(messages));
}

// Empty if there is no such string.
std::string_view string_at(const json& object, std::string_view key) {
  const auto entry = object.find(key);
  if (entry == object.end() || !entry->is_string()) return {};
  return entry->get_ref<const std::string&>();
}

// tokenizer_config.json may hold a list of templates with names.
std::string_view named_template(const json& config, std::string_view name) {
  const auto list = config.find("chat_template");
  if (list == config.end()) return {};
  for (const json& entry : *list)
    if (string_at(entry, "name") == name) return string_at(entry, "template");
  return {};
}

}  // namespace

ChatTemplate::ChatTemplate(std::string_view source, Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)),
      default_(compile(source)),
      only_parts_(takes_only_parts(*default_, tokenizer_)) {
  learn_tags(source, *default_);
  learn_syntax(source);
}

ChatTemplate ChatTemplate::from_text(std::string_view text, const Tokenizer& tokenizer) {
  if (trim_space(text) == "chatml") return {kChatMlTemplate, tokenizer};
  if (text.find("{{") == std::string_view::npos && text.find("{%") == std::string_view::npos)
    throw TemplateError(fmt::format("{:?} is not a Jinja chat template", text.substr(0, 40)));
  return {text, tokenizer};
}

std::optional<ChatTemplate> ChatTemplate::from_gguf(const json& metadata,
                                                    const Tokenizer& tokenizer) {
  std::string_view source = string_at(metadata, "tokenizer.chat_template");
  if (source.empty() && string_at(metadata, "general.architecture") == "deepseek4")
    source = kDeepSeek4Template;
  return from_sources(source, string_at(metadata, "tokenizer.chat_template.tool_use"), tokenizer);
}

std::optional<ChatTemplate> ChatTemplate::from_hugging_face(const json& tokenizer_config,
                                                            std::string_view template_file,
                                                            const Tokenizer& tokenizer) {
  for (const auto source : {template_file, string_at(tokenizer_config, "chat_template")})
    if (!source.empty()) return from_text(source, tokenizer);
  return from_sources(named_template(tokenizer_config, "default"),
                      named_template(tokenizer_config, "tool_use"), tokenizer);
}

std::optional<ChatTemplate> ChatTemplate::from_sources(std::string_view source,
                                                       std::string_view with_tools,
                                                       const Tokenizer& tokenizer) {
  if (source.empty()) return std::nullopt;
  ChatTemplate result = from_text(source, tokenizer);
  if (!with_tools.empty()) {
    result.with_tools_ = compile(with_tools);
    result.learn_tags(with_tools, *result.with_tools_);
    result.learn_syntax(fmt::format("{}{}", source, with_tools));
  }
  return result;
}

void ChatTemplate::learn_tags(std::string_view source, const jinja::Program& program) {
  tags_.add(source);
  tags_.add_delimiters(between_results(program, tokenizer_), tokenizer_);
}

void ChatTemplate::learn_syntax(std::string_view source) {
  omissions_ = {};
  reply_syntax_ = find_syntax(*this, source);
  tags_.add(reply_syntax_.reasoning_open);  // Some templates leave it to the model.
  const CallSyntax* const calls = reply_syntax_.calls;
  if (calls == nullptr) return;
  omissions_ = find_omissions(*this);
  omissions_.tools &= calls->form == ArgumentForm::kJson && !reply_syntax_.harmony;
  omissions_.calls &= (calls->form == ArgumentForm::kJson && !reply_syntax_.harmony) ||
                      calls->form == ArgumentForm::kPython;
}

std::vector<Token> ChatTemplate::encode(const Chat& chat, size_t give_up_above) const {
  return tokenizer_.encode_chat(render(chat), give_up_above);
}

MarkedText ChatTemplate::render(const Chat& chat) const {
  const auto has_several_calls = [](const ordered_json& one) { return count_calls(one) > 1; };
  if (omissions_.later_calls &&
      std::any_of(chat.messages.begin(), chat.messages.end(), has_several_calls))
    throw TemplateError("it shows only the first call of a message");
  if (reply_syntax_.harmony) {
    ordered_json messages = chat.messages;
    ordered_json tools = chat.tools != nullptr ? *chat.tools : ordered_json();
    ordered_json kwargs = chat.kwargs != nullptr ? *chat.kwargs : ordered_json();
    harmony::adapt_messages(messages);
    harmony::adapt_tools(tools);
    harmony::adapt_variables(kwargs);
    if (kwargs.contains("response_format"))
      messages = with_instructions(std::move(messages),
                                   harmony::describe_format(kwargs["response_format"]));
    return render_as_given({messages, &tools, &kwargs, chat.add_generation_prompt});
  }
  if (!omissions_.tools || chat.tools == nullptr || chat.tools->empty())
    return render_as_given(chat);
  const ordered_json messages =
      with_instructions(chat.messages, describe_tools(*chat.tools, *reply_syntax_.calls));
  return render_as_given({messages, chat.tools, chat.kwargs, chat.add_generation_prompt});
}

MarkedText ChatTemplate::render_as_given(const Chat& chat) const {
  const bool has_tools = chat.tools != nullptr && !chat.tools->is_null();
  const jinja::Program& program = has_tools && with_tools_ ? *with_tools_ : *default_;
  const CallSyntax* const calls_in_text = omissions_.calls ? reply_syntax_.calls : nullptr;
  if (!only_parts_)
    return jinja::render(program, variables_of(chat, tokenizer_, tags_, calls_in_text));
  const ordered_json messages = in_parts(chat.messages);
  const Chat parted{messages, chat.tools, chat.kwargs, chat.add_generation_prompt};
  return jinja::render(program, variables_of(parted, tokenizer_, tags_));
}

std::set<std::string> ChatTemplate::unknown_names() const {
  std::set<std::string> names = jinja::unknown_names(*default_);
  if (with_tools_) names.merge(jinja::unknown_names(*with_tools_));
  return names;
}

}  // namespace tessera
