// OpenAI's /v1/chat/completions.
#include <fmt/format.h>

#include <limits>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "server/openai.h"

namespace tessera {
namespace {

std::string read_role(const Field& field) {
  const std::string& role = field.text();
  if (role == "developer") return "system";
  if (role == "system" || role == "user" || role == "assistant" || role == "tool") return role;
  field.refuse(fmt::format("must be system, developer, user, assistant or tool, not {}",
                           describe(field.json())));
}

// Templates expect one string.
std::string read_content(const Field& field) {
  if (field.json().is_string()) return field.text();
  if (!field.json().is_array()) field.refuse("must be a string or an array of content parts");
  std::string content;
  for (size_t i = 0; i < field.size(); ++i) {
    const Field part = field.at(i);
    const std::string type = part["type"].text();
    if (type != "text" && type != "refusal")
      part["type"].refuse(
          fmt::format("is {}, but only text is supported", describe(part["type"].json())),
          "unsupported_parameter");
    if (i > 0) content += '\n';
    content += part[type].text();
  }
  return content;
}

// The API has a call's arguments as a string of JSON, and templates expect the object.
Json read_tool_calls(const Field& field) {
  Json calls = field.array();
  for (size_t i = 0; i < field.size(); ++i) {
    const Field function = field.at(i)["function"];
    function["name"].text();
    if (!function["arguments"].json().is_string()) continue;
    try {
      calls[i]["function"]["arguments"] = parse_object(function["arguments"].text());
    } catch (const ApiError&) {
      continue;  // A model's malformed call is still part of the history.
    }
  }
  return calls;
}

Json read_message(const Field& field) {
  field.object();
  Json message;
  message["role"] = read_role(field["role"]);
  const bool calls_tools = message["role"] == "assistant" && field["tool_calls"];
  message["content"] = calls_tools && !field["content"] ? "" : read_content(field["content"]);
  for (const char* const key : {"name", "tool_call_id", "reasoning_content"})
    if (field[key]) message[key] = field[key].text();
  if (calls_tools && field["tool_calls"].size() > 0)
    message["tool_calls"] = read_tool_calls(field["tool_calls"]);
  return message;
}

Json read_messages(const Field& field) {
  if (field.size() == 0) field.refuse("must hold at least one message");
  Json messages = Json::array();
  for (size_t i = 0; i < field.size(); ++i) messages.push_back(read_message(field.at(i)));
  return messages;
}

// The template may show tools to the model, but a call in a reply would come back as mere text.
const Json* read_tools(const Field& body) {
  const Field tools = body["tools"];
  const Field choice = body["tool_choice"];
  const bool forbidden = choice && choice.json() == "none";
  if (choice && !forbidden && choice.json() != "auto")
    openai::refuse_unsupported(choice, R"(other than as "none" or "auto")");
  if (!tools || tools.size() == 0) return nullptr;
  if (!forbidden) openai::refuse_unsupported(tools, R"(unless 'tool_choice' is "none")");
  for (size_t i = 0; i < tools.size(); ++i) tools.at(i)["function"]["name"].text();
  return &tools.json();
}

std::vector<Token> read_prompt(const Field& body, const ServedModel& model) {
  const Json messages = read_messages(body["messages"]);
  const Field kwargs = body["chat_template_kwargs"];
  const Chat chat{
      .messages = messages,
      .tools = read_tools(body),
      .kwargs = kwargs ? &kwargs.object() : nullptr,
      .add_generation_prompt = body["add_generation_prompt"].flag(true),
  };
  if (!model.chat_template)
    body["messages"].refuse("needs a chat template, which this model lacks; use /v1/completions");
  try {
    return model.chat_template->encode(chat, model.context());
  } catch (const TextTooLong&) {
    throw prompt_too_long("messages", model.context());
  } catch (const TemplateError& error) {
    throw ApiError(400,
                   fmt::format("The model's chat template refused 'messages': {}", error.what()),
                   "messages");
  }
}

int read_alternatives(const Field& body) {
  const auto count = static_cast<int>(body["top_logprobs"].integer(0, kMaxTopLogprobs, 0));
  if (body["logprobs"].flag(false)) return count;
  if (count > 0) body["top_logprobs"].refuse("needs 'logprobs' to be true");
  return -1;
}

class ChatWriter final : public openai::Writer {
 public:
  ChatWriter(const Field& body, const ServedModel& model, int alternatives)
      : Writer({"chatcmpl", "chat.completion", "chat.completion.chunk"}, body, model),
        tokenizer_(model.tokenizer),
        alternatives_(alternatives) {}

  // As from OpenAI, the role and the finish reason come in chunks of their own.
  std::string events(const Delta& delta) override {
    std::string events;
    const auto add = [&](Json change, Json scores, Json reason) {
      events +=
          chunk(choice(delta, "delta", std::move(change), std::move(scores), std::move(reason)));
    };
    if (delta.first) add({{"role", "assistant"}, {"content", ""}}, nullptr, nullptr);
    if (!delta.ending || !delta.text.empty() || !visible_tokens(delta).empty())
      add({{"content", delta.text}}, logprobs(delta), nullptr);
    if (delta.ending) add(Json::object(), nullptr, openai::finish_reason(delta));
    return events;
  }

 private:
  Json whole_choice(const Delta& delta) override {
    return choice(delta, "message",
                  {{"role", "assistant"}, {"content", delta.text}, {"refusal", nullptr}},
                  logprobs(delta), openai::finish_reason(delta));
  }

  static Json choice(const Delta& delta, const char* key, Json message, Json scores, Json reason) {
    Json choice;
    choice["index"] = delta.choice;
    choice[key] = std::move(message);
    choice["finish_reason"] = std::move(reason);
    choice["logprobs"] = std::move(scores);
    return choice;
  }

  // The token that ends the turn is no part of the content.
  static std::span<const SampleResult> visible_tokens(const Delta& delta) {
    const bool drop_last = delta.ending == Ending::kEndToken && !delta.tokens.empty();
    return {delta.tokens.data(), delta.tokens.size() - (drop_last ? 1 : 0)};
  }

  Json logprobs(const Delta& delta) const {
    if (alternatives_ < 0) return nullptr;
    Json scores = {{"content", Json::array()}, {"refusal", nullptr}};
    for (const SampleResult& score : visible_tokens(delta)) {
      Json row = entry(score.token, score.logprob);
      Json& top = row["top_logprobs"] = Json::array();
      for (const TokenLogprob& other : std::span(score.top, alternatives_))
        top.push_back(entry(other.token, other.logprob));
      scores["content"].push_back(std::move(row));
    }
    return scores;
  }

  Json entry(Token token, float logprob) const {
    const std::string_view bytes = tokenizer_.bytes(token);
    return {{"token", openai::token_name(bytes)},
            {"logprob", logprob},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }

  const Tokenizer& tokenizer_;
  int alternatives_;
};

}  // namespace

Job read_chat(const Field& body, const ServedModel& model) {
  Job job = openai::read_common_fields(body, model);
  openai::refuse_any_of(
      body, {"functions", "function_call", "audio", "web_search_options", "reasoning_effort"});
  if (const Field prefill = body["continue_final_message"]; prefill.flag(false))
    openai::refuse_unsupported(prefill);
  const Field modalities = body["modalities"];
  if (modalities && modalities.array() != Json::array({"text"}))
    openai::refuse_unsupported(modalities, R"(other than as ["text"])");

  Request& work = job.request.work;
  work.max_tokens = openai::read_max_tokens(
      body["max_completion_tokens"],
      openai::read_max_tokens(body["max_tokens"], std::numeric_limits<int>::max()));
  work.sampling.logprobs = read_alternatives(body);
  job.request.prompt_field = "messages";
  work.prompts.push_back(read_prompt(body, model));
  job.writer = std::make_unique<ChatWriter>(body, model, work.sampling.logprobs);
  return job;
}

}  // namespace tessera
