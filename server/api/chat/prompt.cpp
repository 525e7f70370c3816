#include "server/api/chat/prompt.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <exception>
#include <utility>

#include "server/api/chat/history.h"
#include "server/api/chat/image_references.h"
#include "server/api/chat/lost_text.h"
#include "server/api/chat/transcript.h"
#include "text/reply/harmony.h"
#include "text/reply/white_space.h"

namespace tessera {
namespace {

// Nearest first, and of two as near the higher.
std::vector<std::string_view> other_efforts(std::string_view effort) {
  const ptrdiff_t at = std::ranges::find(kEfforts, effort) - kEfforts.begin();
  std::vector<std::string_view> others;
  for (ptrdiff_t distance = 1; distance < std::ssize(kEfforts); ++distance)
    for (const ptrdiff_t i : {at + distance, at - distance})
      if (0 <= i && i < std::ssize(kEfforts)) others.push_back(kEfforts[i]);
  return others;
}

// As llama-server gives it. Without it, Llama 3's templates tell the model that it is July 2024.
std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  return fmt::format("{:%d %b %Y}", local);
}

template <class Error, class Render>
std::optional<MarkedText> unless_thrown(Render render) {
  try {
    return render();
  } catch (const Error&) {
    return std::nullopt;
  }
}

// A conversation's template, tools and variables, for any version of its messages.
class Renderer {
 public:
  // `model` must have a template.
  Renderer(const Conversation& conversation, const ServedModel& model, std::optional<bool> thinking)
      : conversation_(conversation),
        template_(model.chat_template.value()),
        defaults_(model.defaults),
        thinking_(thinking) {
    for (const Tool& tool : conversation.tools) tools_.push_back(tool.definition);
  }

  MarkedText render(const Json& messages) const {
    if (conversation_.images.empty()) return render_at_any_effort(messages);
    return render_at_any_effort(with_image_parts(messages));
  }

  std::optional<MarkedText> try_render(const Json& messages) const {
    return unless_thrown<TemplateError>([&] { return render(messages); });
  }

 private:
  // Clients cannot know which levels a template has: Qwen3.8's raises on "high".
  MarkedText render_at_any_effort(const Json& messages) const {
    const std::string& effort = conversation_.effort;
    const auto try_at = [&](std::string_view level) {
      return unless_thrown<TemplateRaised>([&] { return render_at(messages, level); });
    };
    if (effort.empty()) return render_at(messages, {});
    if (std::optional<MarkedText> prompt = try_at(effort)) return std::move(*prompt);
    // If this raises too, the level was not at fault.
    MarkedText at_default = render_at(messages, {});
    for (const std::string_view other : other_efforts(effort))
      if (std::optional<MarkedText> prompt = try_at(other)) return std::move(*prompt);
    return at_default;
  }

  MarkedText render_at(const Json& messages, std::string_view effort) const {
    Json variables = Json::object();
    if (const Field given = conversation_.body["chat_template_kwargs"]) variables = given.object();
    // What is set first stays: the client's variables, then its fields, then the server's.
    if (thinking_) variables.emplace("enable_thinking", *thinking_);
    if (!effort.empty()) variables.emplace("reasoning_effort", effort);
    if (conversation_.answer && conversation_.answer->schema != nullptr)
      variables.emplace("response_format",
                        Json(*conversation_.answer->schema));  // DeepSeek shows it.
    if (defaults_.thinking) variables.emplace("enable_thinking", *defaults_.thinking);
    const Json usual = parse_object(defaults_.template_variables);
    variables.insert(usual.begin(), usual.end());
    variables.emplace("date_string", today());
    return template_.render({.messages = messages,
                             .tools = tools_.empty() ? nullptr : &tools_,
                             .kwargs = &variables,
                             .add_generation_prompt = conversation_.add_generation_prompt});
  }

  const Conversation& conversation_;
  const ChatTemplate& template_;
  const RequestDefaults& defaults_;
  std::optional<bool> thinking_;
  Json tools_ = Json::array();
};

bool shows_all(const Renderer& renderer, const MarkedText& prompt, const Json& messages) {
  if (plainly_shows_all(prompt, messages)) return true;
  // A template that fails on a label has read the text.
  const std::optional<MarkedText> labelled = renderer.try_render(with_labels(messages));
  return !labelled || shows_all_labels(labelled->str(), messages);
}

// A prompt that holds every message. If the template fails on every version of them, the error is
// that of the messages as they were sent.
Prompt render(const Renderer& renderer, const Json& given, const ChatImages& images) {
  std::optional<MarkedText> prompt;  // The latest, even if it lacks a message.
  std::exception_ptr first_error;
  std::vector<size_t> order;
  const auto shows = [&](const Json& messages) {
    try {
      prompt = renderer.render(messages);
      if (!images.empty()) order = referenced_images(messages);
      return images.all_marked(*prompt) && shows_all(renderer, *prompt, messages);
    } catch (const TemplateError&) {
      if (!first_error) first_error = std::current_exception();
      return false;
    }
  };
  const auto accept = [&](const Json& messages) {
    return shows(messages) || (!images.empty() && shows(give_images_to_user(messages)));
  };
  const bool complete =
      accept(given) || offer_repairs(given, accept) || (prompt && accept(as_one_message(given)));
  if (!prompt) std::rethrow_exception(first_error);
  if (!complete)
    throw TemplateError(fmt::format("it leaves their {} out of the prompt",
                                    images.all_marked(*prompt) ? "text" : "images"));
  return {.text = std::move(*prompt), .images = std::move(order)};
}

// Clients that know no field for reasoning write it into the answer, between the model's tags.
Prefill separate_reasoning(const Prefill& prefill, const ReplySyntax& syntax) {
  std::string_view text = trim_start(prefill.answer);
  if (syntax.reasoning_open.empty() || !text.starts_with(syntax.reasoning_open)) return prefill;
  text = trim_start(text.substr(syntax.reasoning_open.size()));
  const size_t end = text.find(syntax.reasoning_close);
  if (end == std::string_view::npos) return {.reasoning = std::string(text), .in_reasoning = true};
  return {
      .reasoning = std::string(trim_end(text.substr(0, end))),
      .answer = std::string(trim_start(text.substr(end + syntax.reasoning_close.size()), "\n"))};
}

// The reasoning is left out if the template has ended it, or the model has none.
void append_prefill(const Prefill& prefill, const ReplySyntax& syntax, Prompt& prompt) {
  MarkedText& text = prompt.text;
  if (prompt.start == ReplyStart::kUndecided && prefill.has_reasoning()) {
    text.append(syntax.reasoning_open);
    if (!syntax.harmony) text.append("\n");
    prompt.start = ReplyStart::kReasoning;
  }
  if (prompt.start == ReplyStart::kReasoning) {
    // Where <think> has a line to itself, so has </think>, and an empty one follows.
    const bool own_line = text.str().ends_with("<think>\n");
    text.append(prefill.reasoning, Mark::kClient);
    prompt.continued = prefill.in_reasoning && !prefill.reasoning.empty();
    if (prefill.in_reasoning) return;
    text.append(own_line ? "\n</think>\n\n" : syntax.reasoning_close);
    if (syntax.harmony) text.append(harmony::kNextMessage);
  }
  if (syntax.harmony && prompt.start != ReplyStart::kAnswer) text.append(harmony::kFinalHeader);
  text.append(prefill.answer, Mark::kClient);
  prompt.start = ReplyStart::kAnswer;
}

}  // namespace

Prompt write_prompt(const Conversation& conversation, const ServedModel& model) {
  const std::string& field = conversation.messages_field;
  if (!model.chat_template)
    conversation.body[field].refuse(
        "needs a chat template, which this model lacks; use /v1/completions, or start the server "
        "with --chat-template-file");
  if (conversation.messages.empty()) conversation.body[field].refuse("must hold some text");
  const ReplySyntax& syntax = model.chat_template->reply_syntax();
  std::optional<Prefill> prefill;
  if (conversation.prefill) prefill = separate_reasoning(*conversation.prefill, syntax);
  const Renderer renderer(conversation, model,
                          prefill ? prefill->has_reasoning() : conversation.thinking);
  Prompt prompt{};
  try {
    prompt = render(renderer, conversation.messages, conversation.images);
  } catch (const TemplateError& error) {
    throw ApiError(
        400, fmt::format("The model's chat template refused '{}': {}", field, error.what()), field);
  }
  prompt.start = reply_start(syntax, prompt.text.str());
  if (prefill) append_prefill(*prefill, syntax, prompt);
  return prompt;
}

// Only the template knows where a message starts, so it is given another one in that place.
int count_preamble(const Conversation& conversation, const ServedModel& model,
                   std::span<const Token> tokens) {
  const Json& given = conversation.messages;
  const auto is_system = [](const Json& message) { return is_from(message, "system"); };
  const auto is_reply = [](const Json& message) { return is_from(message, "assistant"); };
  Json probe(given.begin(), std::ranges::find_if_not(given, is_system));
  if (std::ranges::any_of(given, is_reply) || (probe.empty() && conversation.tools.empty()))
    return 0;
  probe.push_back({{"role", "user"}, {"content", "?"}});
  const std::optional<MarkedText> text =
      Renderer(conversation, model, conversation.thinking).try_render(probe);
  if (!text) return 0;
  try {
    const std::vector<Token> other =
        conversation.images.tokenize(*text, {}, worth_counting(model.context()));
    return static_cast<int>(std::ranges::mismatch(tokens, other).in1 - tokens.begin());
  } catch (const TextTooLong&) {
    return 0;
  }
}

}  // namespace tessera
