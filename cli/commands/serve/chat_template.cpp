#include "cli/commands/serve/chat_template.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "cli/model.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

// More of llama-server's names, for the turns of these families. ChatTemplate itself knows chatml.
constexpr std::pair<std::string_view, std::string_view> kNamedTemplates[] = {
    {"llama3", R"jinja(
{%- for message in messages -%}
  {{- '<|start_header_id|>' ~ message.role ~ '<|end_header_id|>\n\n' -}}
  {{- message.content | trim ~ '<|eot_id|>' -}}
{%- endfor -%}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt -}})jinja"},
    {"command-r", R"jinja(
{%- set tags = {'system': '<|SYSTEM_TOKEN|>', 'assistant': '<|CHATBOT_TOKEN|>'} -%}
{%- for message in messages -%}
  {{- '<|START_OF_TURN_TOKEN|>' ~ tags.get(message.role, '<|USER_TOKEN|>') -}}
  {{- message.content | trim ~ '<|END_OF_TURN_TOKEN|>' -}}
{%- endfor -%}
{{- '<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>' if add_generation_prompt -}})jinja"},
};

// Completions do not need the template, so one that does not parse is no reason to stop.
std::optional<ChatTemplate> usable_template(const ModelFiles& files, const Tokenizer& tokenizer) {
  try {
    std::optional<ChatTemplate> chat_template = read_chat_template(files, tokenizer);
    if (chat_template) return chat_template;
    if (const std::vector<Token> tag = tokenizer.encode("<|im_start|>");
        tag.size() == 1 && tokenizer.is_control(tag.front())) {
      spdlog::warn("the model has no chat template, but has ChatML's tokens, so chat uses ChatML");
      return ChatTemplate::from_text("chatml", tokenizer);
    }
    spdlog::warn("chat is off: the model has no chat template");
    return std::nullopt;
  } catch (const TemplateError& error) {
    spdlog::warn("chat is off: the model's chat template does not parse: {}", error.what());
    return std::nullopt;
  }
}

ChatTemplate given_template(const std::string& path, const Tokenizer& tokenizer) {
  std::string source = read_utf8(path);
  // Blank lines after a last statement are an editor's, and would land inside the model's turn.
  if (const std::string kept = source.substr(0, source.find_last_not_of("\r\n") + 1);
      kept.ends_with("%}"))
    source = kept;
  if (source.starts_with("\"{") ||
      (source.starts_with('{') && source.find("\"chat_template\"") != std::string::npos))
    refuse(path, "this is JSON; save the text of its chat_template in a file of its own");
  try {
    return ChatTemplate::from_text(source, tokenizer);
  } catch (const TemplateError& error) {
    refuse(path, "the chat template does not parse: {}", error.what());
  }
}

bool writes_images(const std::optional<ChatTemplate>& chat, const std::string& marker) try {
  const auto messages = nlohmann::ordered_json::parse(
      R"([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}])");
  return chat && chat->render({messages}).str().find(marker) != std::string::npos;
} catch (const TemplateError&) {
  return false;
}

}  // namespace

std::optional<ChatTemplate> choose_template(const ModelFiles& files, const std::string& path,
                                            const std::string& text, const Tokenizer& tokenizer) {
  if (!path.empty()) return given_template(path, tokenizer);
  if (text.empty()) return usable_template(files, tokenizer);
  for (const auto& [name, source] : kNamedTemplates)
    if (text == name) return ChatTemplate(source, tokenizer);
  const bool is_jinja = text.find('{') != std::string::npos;
  if (!is_jinja && text.find_first_of("./") != std::string::npos)
    return given_template(expand_tilde(text), tokenizer);
  try {
    return ChatTemplate::from_text(text, tokenizer);
  } catch (const TemplateError& error) {
    if (is_jinja) refuse("--chat-template", "it does not parse: {}", error.what());
    refuse(
        "--chat-template",
        "no template is called {}. Leave the flag out to use the model's own, or give a Jinja file",
        quote(text));
  }
}

std::optional<ChatTemplate> template_for_images(const std::optional<ChatTemplate>& own,
                                                const std::string& marker, const ModelFiles& files,
                                                const Tokenizer& tokenizer) try {
  if (writes_images(own, marker)) return own;
  std::optional<ChatTemplate> other = read_processor_template(files, tokenizer);
  if (!writes_images(other, marker)) return own;
  spdlog::info("chat uses chat_template.json, since the tokenizer's template shows no images");
  return other;
} catch (const std::runtime_error& error) {
  spdlog::warn("chat_template.json is unusable: {}", error.what());
  return own;
}

}  // namespace tessera::cli
