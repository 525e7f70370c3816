// A template's source as lexemes, with white space trimmed as under trim_blocks and lstrip_blocks.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::jinja {

struct Lexeme {
  enum class Type : uint8_t {
    Text,
    OpenPrint,  // {{
    OpenBlock,  // {%
    Close,      // }} or %}
    Name,
    String,  // Its text has no quotes, and its escapes are resolved.
    Integer,
    Float,
    Symbol,
    End,
  };

  Type type;
  std::string text;
  int line;
};

// The last lexeme is an End.
std::vector<Lexeme> lex(std::string_view source);

[[noreturn]] void fail_at(int line, const std::string& message);

}  // namespace tessera::jinja
