#include "text/chat/template_tags.h"

namespace tessera {
namespace {

// `visit` gets each tag as a view into `text`.
template <class Visit>
void for_each_tag(std::string_view text, Visit visit) {
  for (size_t begin = text.find_first_of("<["); begin != std::string_view::npos;) {
    const size_t end = text.find_first_of("<>[] \n", begin + 1);
    if (end == std::string_view::npos) return;
    if (text[end] == (text[begin] == '<' ? '>' : ']')) visit(text.substr(begin, end + 1 - begin));
    begin = text.find_first_of("<[", end);
  }
}

bool is_token(std::string_view tag, const Tokenizer& tokenizer) {
  MarkedText literal;
  literal.append(tag, Mark::kLiteral);
  return tokenizer.encode(literal) != tokenizer.encode(tag);
}

}  // namespace

void TemplateTags::add(std::string_view text) {
  for_each_tag(text, [&](std::string_view tag) { tags_.emplace(tag, Quoting::kLiteral); });
}

void TemplateTags::add_delimiters(std::string_view text, const Tokenizer& tokenizer) {
  for_each_tag(text, [&](std::string_view tag) {
    tags_[std::string(tag)] = is_token(tag, tokenizer) ? Quoting::kLiteral : Quoting::kEscaped;
  });
}

MarkedText TemplateTags::quote(std::string_view result) const {
  MarkedText quoted;
  size_t done = 0;
  for_each_tag(result, [&](std::string_view tag) {
    const auto known = tags_.find(tag);
    if (known == tags_.end()) return;
    const size_t at = tag.data() - result.data();
    quoted.append(result.substr(done, at - done), Mark::kClient);
    done = at + tag.size();
    if (known->second == Quoting::kEscaped) {
      quoted.append(tag.starts_with('<') ? "&lt;" : "&#91;", Mark::kClient);
      tag.remove_prefix(1);
    }
    quoted.append(tag, Mark::kLiteral);
  });
  quoted.append(result.substr(done), Mark::kClient);
  return quoted;
}

}  // namespace tessera
