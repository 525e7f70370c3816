// OpenAI's /v1/chat/completions.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "server/common_fields.h"
#include "server/conversation.h"
#include "server/openai.h"
#include "server/transcript.h"

namespace tessera {
namespace {

using Kind = ReplyPart::Kind;

Json read_tool_calls(const Field& field) {
  Json calls = field.array();
  for (size_t i = 0; i < field.size(); ++i) {
    const Field function = field.at(i)["function"];
    function["name"].text();
    calls[i]["function"]["arguments"] = read_arguments(function["arguments"]);
  }
  return calls;
}

Json read_message(const Field& field) {
  field.object();
  const std::string& role =
      field["role"].one_of({"system", "developer", "user", "assistant", "tool"});
  const bool calls_tools = role == "assistant" && field["tool_calls"];
  const Field content = role == "assistant" && !field["content"] && field["refusal"]
                            ? field["refusal"]
                            : field["content"];
  const bool may_be_silent =
      calls_tools || (role == "assistant" && (field["reasoning_content"] || field["reasoning"]));
  Json message;
  message["role"] = role == "developer" ? "system" : role;
  message["content"] =
      may_be_silent && !content ? "" : read_text_parts(content, {"text", "refusal"});
  // What vLLM's and OpenRouter's clients call it.
  if (const Field other = field["reasoning"]; other && other.json().is_string())
    message["reasoning_content"] = other.text();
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
  return conversation;
}

void refuse_what_cannot_be_done(const Field& body) {
  refuse_any_of(body, {"functions", "audio", "web_search_options"});
  if (const Field call = body["function_call"];
      call && call.json() != "none" && call.json() != "auto")
    refuse_unsupported(call, "with a function: use 'tools' and 'tool_choice'");
  if (const Field prefill = body["continue_final_message"]; prefill.flag(false))
    refuse_unsupported(prefill);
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

Json call_json(const ReplyPart& call) {
  const Json function = {{"name", call.name}, {"arguments", call.text}};
  return {{"id", random_id("call_")}, {"type", "function"}, {"function", function}};
}

class ChatWriter final : public openai::Writer {
 public:
  ChatWriter(const Field& body, const ServedModel& model, int alternatives)
      : Writer({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, body, model),
        tokenizer_(model.tokenizer),
        alternatives_(alternatives) {}

  // As from OpenAI, the role and the finish reason come in chunks of their own.
  std::string events(const Delta& delta) override {
    std::string events;
    const auto add = [&](Json change, Json scores) {
      events += chunk(choice(delta, "delta", std::move(change), std::move(scores), nullptr));
    };
    if (delta.first) add({{"role", "assistant"}, {"content", ""}}, nullptr);
    if (!delta.ending || !delta.parts.empty() || !visible_tokens(delta).empty())
      add(change(delta), logprobs(delta));
    if (delta.ending)
      events += chunk(choice(delta, "delta", Json::object(), nullptr, openai::finish_reason(delta)),
                      delta.totals);
    return events;
  }

 private:
  Json whole_choice(const Delta& delta) override {
    const std::string text = delta.text();
    Json message = {{"role", "assistant"},
                    {"content", text.empty() && delta.calls > 0 ? Json() : Json(text)},
                    {"refusal", nullptr}};
    if (std::string reasoning = delta.text(Kind::kReasoning); !reasoning.empty())
      message["reasoning_content"] = std::move(reasoning);
    for (const ReplyPart& part : delta.parts)
      if (part.kind == Kind::kCall) message["tool_calls"].push_back(call_json(part));
    return choice(delta, "message", std::move(message), logprobs(delta),
                  openai::finish_reason(delta));
  }

  // A token whose text is held back still has its chunk.
  static Json change(const Delta& delta) {
    if (delta.parts.empty()) return {{delta.reasoning ? "reasoning_content" : "content", ""}};
    Json change;
    int64_t index = delta.calls - std::ranges::count(delta.parts, Kind::kCall, &ReplyPart::kind);
    for (const ReplyPart& part : delta.parts) {
      if (part.kind == Kind::kCall) {
        change["tool_calls"].emplace_back(call_json(part))["index"] = index++;
      } else {
        change[part.kind == Kind::kText ? "content" : "reasoning_content"] = delta.text(part.kind);
      }
    }
    return change;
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
  Job job = read_common_fields(body, model);
  refuse_what_cannot_be_done(body);
  Request& work = job.request.work;
  work.max_tokens =
      read_max_tokens(body["max_completion_tokens"], read_max_tokens(body["max_tokens"], model));
  work.sampling.logprobs = read_alternatives(body);
  pose(read_conversation(body), model, job.request);
  job.writer = std::make_unique<ChatWriter>(body, model, work.sampling.logprobs);
  return job;
}

}  // namespace tessera
