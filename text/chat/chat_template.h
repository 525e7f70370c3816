// A conversation to a prompt, through the model's own template, as transformers does it.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/template_tags.h"
#include "text/jinja/error.h"
#include "text/marked_text.h"
#include "text/reply/sample_call.h"
#include "text/reply/syntax.h"
#include "text/tokenizer/tokenizer.h"

namespace tessera {

namespace jinja {
struct Program;
}

// What a client sent. It is only borrowed for the call. A binary value in it holds the digits of an
// integer beyond 64 bits.
struct Chat {
  const nlohmann::ordered_json& messages;
  const nlohmann::ordered_json* tools = nullptr;
  // An object of further variables, such as enable_thinking. It cannot replace the others.
  const nlohmann::ordered_json* kwargs = nullptr;
  bool add_generation_prompt = true;
};

// Immutable: any number of threads may share one, and copies are cheap.
class ChatTemplate {
 public:
  // All four throw TemplateError for a template that does not parse.
  ChatTemplate(std::string_view source, Tokenizer tokenizer);
  // `text` is Jinja, or the name "chatml". Other text would be the whole prompt, and is refused.
  static ChatTemplate from_text(std::string_view text, const Tokenizer& tokenizer);
  // These give nothing for a model without a template, save a DeepSeek-V4 GGUF file, which gets a
  // built-in one.
  static std::optional<ChatTemplate> from_gguf(const nlohmann::json& metadata,
                                               const Tokenizer& tokenizer);
  // `template_file` is the text of chat_template.jinja, which wins; empty if there is none.
  static std::optional<ChatTemplate> from_hugging_face(const nlohmann::json& tokenizer_config,
                                                       std::string_view template_file,
                                                       const Tokenizer& tokenizer);

  // The prompt's tokens. Only the template can produce a control token: the same spelling in a
  // message, a tool or a variable is ordinary text. For BOS, see encode_chat().
  // Throws TemplateRaised if the template refuses the chat, and TemplateError if it fails on it.
  // For `give_up_above`, see EncodeOptions.
  std::vector<Token> encode(const Chat& chat, size_t give_up_above = SIZE_MAX) const;

  // The prompt's text, with the client's bytes marked. Throws as above.
  MarkedText render(const Chat& chat) const;

  const ReplySyntax& reply_syntax() const { return reply_syntax_; }
  std::set<std::string> unknown_names() const;  // See jinja::unknown_names().

 private:
  static std::optional<ChatTemplate> from_sources(std::string_view source,
                                                  std::string_view with_tools,
                                                  const Tokenizer& tokenizer);

  MarkedText render_as_given(const Chat& chat) const;
  void learn_tags(std::string_view source, const jinja::Program& program);
  void learn_syntax(std::string_view source);

  Tokenizer tokenizer_;
  ReplySyntax reply_syntax_;
  Omissions omissions_;  // Those that render() makes up for, or refuses.
  TemplateTags tags_;
  std::shared_ptr<const jinja::Program> default_;
  std::shared_ptr<const jinja::Program> with_tools_;  // Null unless the model has one apart.
  bool only_parts_;  // It takes a message's content as a list of parts, and never as a string.
};

}  // namespace tessera
