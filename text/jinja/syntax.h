// A parsed template.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace tessera::jinja {

struct Expression {
  // Each comment lists the operands.
  enum class Type : uint8_t {
    Literal,
    Variable,
    List,        // items
    Tuple,       // items
    Dict,        // keys and values in turn
    Attribute,   // value
    Item,        // value, key
    Slice,       // value, start, stop, step
    Call,        // function, arguments
    Filter,      // value, arguments
    Test,        // value, arguments
    Keyword,     // value: an argument with a name
    Not,         // value
    And,         // left, right
    Or,          // left, right
    Binary,      // left, right
    Choice,      // if true, condition, if false
    BlockOutput  // What the body of a `set` or `filter` block printed.
  };

  Type type = Type::Literal;
  Operator op = Operator::Add;
  int height = 1;
  std::string name;
  Value literal;
  std::vector<Expression> operands;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  // Each comment lists the expressions, then the blocks.
  enum class Type : uint8_t {
    Print,  // value; perhaps a block for its BlockOutput
    Set,    // target, value; perhaps a block for its BlockOutput
    If,     // conditions; a block for each
    For,    // target, items, perhaps a filter; body, perhaps else
    Macro,  // name, then parameters as Keywords with their defaults; body
    Break,
    Continue,
  };

  Type type;
  int line;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

struct Program {
  Block body;
};

Program parse(std::string_view source);

}  // namespace tessera::jinja
