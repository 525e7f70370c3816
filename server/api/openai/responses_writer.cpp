// OpenAI's /v1/responses: the reply. A whole one is what its stream would have ended with.
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/block_writer.h"
#include "server/api/openai/openai.h"
#include "server/api/openai/responses.h"

namespace tessera::responses {
namespace {

using Kind = ReplyPart::Kind;

Json usage_json(const Usage& usage) {
  return {
      {"input_tokens", usage.prompt_tokens},
      {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
      {"output_tokens", usage.completion_tokens},
      {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
      {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
}

Json content_part(Kind kind, const std::string& text) {
  if (kind == Kind::kReasoning) return {{"type", "reasoning_text"}, {"text", text}};
  return {{"type", "output_text"},
          {"text", text},
          {"annotations", Json::array()},
          {"logprobs", Json::array()}};
}

// A custom tool's text, which the model writes as the argument "input".
class CustomInput {
 public:
  // What the call, which has grown, adds to the text.
  std::string read(const ReplyPart& call) {
    const std::string& arguments = call.text;
    if (!arguments.starts_with(kStart)) return call.unfinished ? "" : from_other(arguments);
    const size_t from = read_;
    while (read_ < arguments.size() && arguments[read_] != '"')
      read_ += arguments[read_] == '\\' ? 2 : 1;
    return Json::parse('"' + arguments.substr(from, read_ - from) + '"').get<std::string>();
  }

 private:
  static constexpr std::string_view kStart = R"({"input":")";

  // What a model that gave other arguments gets is the tool's own complaint.
  static std::string from_other(const std::string& arguments) {
    const Json input = parse_object(arguments)["input"];
    return input.is_string() ? input.get<std::string>() : arguments;
  }

  size_t read_ = kStart.size();
};

class ResponseWriter final : public BlockWriter {
 public:
  ResponseWriter(Json settings, ClientTools tools, const ServedModel& model)
      : BlockWriter(random_id("resp_")), tools_(std::move(tools)) {
    response_ = {{"id", id()},
                 {"object", "response"},
                 {"created_at", std::time(nullptr)},
                 {"model", model.name},
                 {"status", "in_progress"},
                 {"error", nullptr},
                 {"incomplete_details", nullptr},
                 {"output", Json::array()},
                 {"usage", nullptr},
                 {"store", false},
                 {"truncation", "disabled"}};
    for (auto& [name, value] : settings.get_ref<Json::object_t&>())
      response_[name] = std::move(value);
  }

  std::string whole(const std::vector<Delta>& choices, const Usage& usage) override {
    events(choices.front());
    conclude(usage);
    response_["timings"] = openai::timings(usage);
    return dump(response_);
  }

  std::string opening_events(const Usage& /*usage*/) override {
    std::string events = response_event("created");
    return events += response_event("in_progress");
  }

  void add_members(const Json& members) override { response_.update(members); }

  std::string progress_event(const Delta& delta) override {
    return event("in_progress",
                 {{"response", response_}, {"prompt_progress", openai::progress(delta)}});
  }

  std::string keep_alive() override { return response_event("in_progress"); }

  std::string closing_events(const Usage& usage) override {
    const std::string status = conclude(usage);
    return event(status, {{"response", response_}, {"timings", openai::timings(usage)}});
  }

  std::string error_event(const ApiError& error) override {
    response_["status"] = "failed";
    response_["error"] = {{"code", "server_error"}, {"message", error.what()}};
    return response_event("failed");
  }

 private:
  // Returns the status.
  std::string conclude(const Usage& usage) {
    const bool cut_off = reply().cut_off();
    if (reply().within_call) add_item("incomplete");
    if (cut_off) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response_["usage"] = usage_json(usage);
    const char* const status = cut_off ? "incomplete" : "completed";
    response_["status"] = status;
    if (on_whole_reply) on_whole_reply(response_);
    return status;
  }

  std::string open_block(const ReplyPart& first_piece) override {
    item_ = new_item(first_piece);
    custom_input_ = {};
    std::string events = item_event("added");
    if (first_piece.kind != Kind::kCall)
      events += content_event("content_part.added", {{"part", content_part(first_piece.kind, "")}});
    return events;
  }

  std::string extend_block(const ReplyPart& piece) override {
    if (piece.kind != Kind::kCall) return text_event(piece, "delta", "delta");
    const std::string text = is_custom() ? custom_input_.read(block()) : piece.text;
    item_[call_key()].get_ref<std::string&>() += text;
    return text.empty() ? "" : call_event("delta", "delta", text);
  }

  std::string close_block(bool cut_off) override {
    std::string events;
    if (block().kind == Kind::kCall) {
      events = call_event("done", call_key(), item_[call_key()]);
    } else {
      item_["content"].push_back(content_part(block().kind, block().text));
      events = text_event(block(), "done", "text");
      events += content_event("content_part.done", {{"part", item_["content"].back()}});
    }
    add_item(cut_off ? "incomplete" : "completed");
    return events += item_event("done");
  }

  void add_item(const char* status) {
    item_["status"] = status;
    response_["output"].push_back(item_);
  }

  Json new_item(const ReplyPart& part) const {
    const auto item = [](const char* type, const char* prefix, const Json& fields) {
      Json item = {{"id", random_id(prefix)}, {"type", type}, {"status", "in_progress"}};
      item.update(fields);
      return item;
    };
    if (part.kind == Kind::kReasoning)
      return item("reasoning", "rs_", {{"summary", Json::array()}, {"content", Json::array()}});
    if (part.kind == Kind::kText)
      return item("message", "msg_", {{"role", "assistant"}, {"content", Json::array()}});
    const auto known = tools_.find(part.name);
    const ClientTool tool = known != tools_.end() ? known->second : ClientTool{.name = part.name};
    Json call = {{"call_id", random_id("call_")}, {"name", tool.name}};
    if (!tool.group.empty()) call["namespace"] = tool.group;
    call[tool.custom ? "input" : "arguments"] = "";
    return tool.custom ? item("custom_tool_call", "ctc_", call)
                       : item("function_call", "fc_", call);
  }

  bool is_custom() const { return item_["type"] == "custom_tool_call"; }
  const char* call_key() const { return is_custom() ? "input" : "arguments"; }

  // Events are numbered as they are made, so two must not be made in one expression.
  std::string event(const std::string& name, const Json& fields) {
    const std::string type = "response." + name;
    Json data = {{"type", type}, {"sequence_number", sequence_++}};
    data.update(fields);
    if (running_usage && name.ends_with(".delta"))
      data["timings"] = openai::timings(*running_usage);
    return named_event(type, dump(data));
  }

  std::string response_event(const std::string& name) {
    return event(name, {{"response", response_}});
  }

  std::string item_event(const std::string& stage) {
    return event("output_item." + stage, {{"output_index", index()}, {"item", item_}});
  }

  std::string event_within_item(const std::string& name, Json fields) {
    fields["item_id"] = item_["id"];
    fields["output_index"] = index();
    return event(name, fields);
  }

  std::string content_event(const std::string& name, Json fields) {
    fields["content_index"] = 0;
    return event_within_item(name, std::move(fields));
  }

  std::string text_event(const ReplyPart& part, const std::string& stage, const char* key) {
    if (part.kind == Kind::kReasoning)
      return content_event("reasoning_text." + stage, {{key, part.text}});
    return content_event("output_text." + stage, {{key, part.text}, {"logprobs", Json::array()}});
  }

  std::string call_event(const std::string& stage, const char* key, const Json& text) {
    const char* const name = is_custom() ? "custom_tool_call_input." : "function_call_arguments.";
    return event_within_item(name + stage, {{key, text}, {"name", item_["name"]}});
  }

  ClientTools tools_;
  Json response_;  // With the items that are closed.
  Json item_;      // The open one.
  CustomInput custom_input_;
  int64_t sequence_ = 0;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_writer(Json settings, ClientTools tools,
                                         const ServedModel& model) {
  return std::make_unique<ResponseWriter>(std::move(settings), std::move(tools), model);
}

}  // namespace tessera::responses
