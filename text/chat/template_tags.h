// Keeps a tool's result from using the tags of a chat template, as to forge another result.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "text/marked_text.h"
#include "text/tokenizer/tokenizer.h"

namespace tessera {

// A tag is a word in angle or square brackets: <tool_call>, </tool_result>, [/TOOL_RESULTS].
class TemplateTags {
 public:
  // The tags in `text` are the template's. In a result they keep their bytes, but are no tokens.
  void add(std::string_view text);
  // The tags in `text` enclose results. One that is not a token looks the same to the model
  // whoever wrote it, so in a result it is escaped.
  void add_delimiters(std::string_view text, const Tokenizer& tokenizer);

  // A result as the template gets it.
  MarkedText quote(std::string_view result) const;

 private:
  enum class Quoting : uint8_t { kLiteral, kEscaped };

  std::map<std::string, Quoting, std::less<>> tags_;
};

}  // namespace tessera
