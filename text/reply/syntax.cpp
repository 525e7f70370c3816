#include "text/reply/syntax.h"

#include <algorithm>
#include <initializer_list>

#include "text/reply/harmony.h"
#include "text/reply/syntaxes.h"
#include "text/reply/white_space.h"

namespace tessera {
namespace {

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Of syntaxes that share a trigger, one whose inner tag is there too comes first.
const CallSyntax* recognise_calls(std::string_view source) {
  const CallSyntax* by_trigger = nullptr;
  for (const CallSyntax* syntax : kCallSyntaxes) {
    if (syntax->trigger.empty() || !contains(source, syntax->trigger)) continue;
    const std::string_view tag =
        syntax->opening.empty() ? syntax->tags.before_key : syntax->opening;
    if (contains(source, syntax->form == ArgumentForm::kTagged ? tag : syntax->name_end))
      return syntax;
    if (by_trigger == nullptr) by_trigger = syntax;
  }
  // LFM2's earlier templates have no tag of a call, and leave calls to a message's text.
  if (by_trigger == nullptr && contains(source, "List of tools: ")) return &kLfm2Calls;
  const bool llama = contains(source, "<|start_header_id|>") && contains(source, "ipython");
  return llama ? &kLlamaCalls : by_trigger;
}

}  // namespace

const CallSyntax* sibling(const CallSyntax& syntax) {
  if (&syntax == &kQwenJsonCalls) return &kQwenXmlCalls;
  return &syntax == &kQwenXmlCalls ? &kQwenJsonCalls : nullptr;
}

bool ReplySyntax::uses(std::string_view spelling) const {
  const auto in_any = [spelling](std::initializer_list<std::string_view> tags) {
    return std::ranges::any_of(tags, [&](std::string_view tag) { return contains(tag, spelling); });
  };
  if (spelling.empty()) return false;
  if (in_any({reasoning_open, reasoning_close})) return true;
  if (harmony) return in_any({harmony::kStart, harmony::kConstrain});
  if (calls == nullptr) return false;
  const ArgumentTags& tags = calls->tags;
  return in_any({calls->before_calls, calls->after_calls, calls->before_name, calls->after_name,
                 calls->before_id, calls->after_arguments, tags.before_key, tags.before_string,
                 tags.after_value, calls->form == ArgumentForm::kGemma ? kGemmaQuote : ""});
}

ReplySyntax recognise_syntax(std::string_view template_source) {
  if (contains(template_source, harmony::kChannel) && contains(template_source, harmony::kMessage))
    return harmony::kSyntax;
  const CallSyntax* const calls = recognise_calls(template_source);
  for (const ReasoningTags& tags : kReasoningTags)
    if (contains(template_source, tags.mention)) return {tags.open, tags.close, calls};
  return {.calls = calls};
}

ReplyStart reply_start(const ReplySyntax& syntax, std::string_view prompt) {
  prompt = trim_end(prompt);
  const std::string_view before_answer =
      syntax.harmony ? harmony::kFinalHeader : syntax.reasoning_close;
  if (syntax.reasoning_open.empty() || prompt.ends_with(before_answer)) return ReplyStart::kAnswer;
  return prompt.ends_with(syntax.reasoning_open) ? ReplyStart::kReasoning : ReplyStart::kUndecided;
}

}  // namespace tessera
