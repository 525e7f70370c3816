#include "server/api/openai/chat_writer.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

namespace tessera {
namespace {

using Kind = ReplyPart::Kind;

Json call_json(const ReplyPart& call) {
  if (!call.begins_call()) return {{"function", {{"arguments", call.text}}}};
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
    if (delta.first) {  // It is no token, and so has no timings.
      const std::optional<Usage> usage = std::exchange(running_usage, std::nullopt);
      add({{"role", "assistant"}, {"content", nullptr}}, nullptr);
      running_usage = usage;
    }
    if (!delta.ending || !delta.parts.empty() || !visible_tokens(delta).empty())
      add(change(delta), logprobs(delta));
    if (delta.ending)
      events += chunk(choice(delta, "delta", Json::object(), nullptr, openai::finish_reason(delta)),
                      delta.totals);
    return events;
  }

  std::string progress_event(const Delta& delta) override {
    return progress_chunk(choice(delta, "delta", Json::object(), nullptr, nullptr), delta);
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
    return choice(delta, "message", std::move(message), nullptr, openai::finish_reason(delta));
  }

  // A tree of logprobs takes several times the memory of its text, so only one row is ever a tree.
  std::string dump_choice(const Delta& delta) override {
    Json choice = whole_choice(delta);
    if (alternatives_ < 0) return dump(choice);
    choice.erase("logprobs");
    std::string scores = R"({"content":[)";
    for (const SampleResult& score : visible_tokens(delta)) {
      if (scores.back() != '[') scores += ',';
      scores += dump(row(score));
    }
    scores += R"(],"refusal":null})";
    return with_member(dump(choice), "logprobs", scores);
  }

  // A token whose text is held back still has its chunk.
  static Json change(const Delta& delta) {
    if (delta.parts.empty()) return {{delta.reasoning ? "reasoning_content" : "content", ""}};
    Json change;
    int64_t begun = delta.calls - std::ranges::count_if(delta.parts, &ReplyPart::begins_call);
    for (const ReplyPart& part : delta.parts) {
      if (part.kind == Kind::kCall) {
        if (part.begins_call()) ++begun;
        change["tool_calls"].emplace_back(call_json(part))["index"] = begun - 1;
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
    for (const SampleResult& score : visible_tokens(delta)) scores["content"].push_back(row(score));
    return scores;
  }

  Json row(const SampleResult& score) const {
    Json row = entry(score.token, score.logprob);
    Json& top = row["top_logprobs"] = Json::array();
    for (const TokenLogprob& other : std::span(score.top, alternatives_))
      top.push_back(entry(other.token, other.logprob));
    return row;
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

std::unique_ptr<openai::Writer> make_chat_writer(const Field& body, const ServedModel& model,
                                                 int alternatives) {
  return std::make_unique<ChatWriter>(body, model, alternatives);
}

}  // namespace tessera
