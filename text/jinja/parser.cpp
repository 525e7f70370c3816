// Jinja's statements, with loop controls and transformers' `generation` tag.
#include <algorithm>

#include "text/jinja/expression_parser.h"
#include "text/jinja/syntax.h"

namespace tessera::jinja {
namespace {

using Type = Statement::Type;

class Parser {
 public:
  explicit Parser(std::string_view source) : in_(lex(source)) {}

  Program run() {
    try {
      return {statements({})};
    } catch (const TemplateError& error) {
      fail_at(in_.peek().line, error.what());
    }
  }

 private:
  void close() { in_.expect(Lexeme::Type::Close, "the end of the tag"); }

  // Stops inside the first tag named in `ends`, before its name.
  Block statements(std::initializer_list<std::string_view> ends) {
    const Level level(in_.depth(), kMaxNesting);
    Block block;
    for (;;) {
      const Lexeme& lexeme = in_.next();
      Statement statement{Type::Print, lexeme.line};
      if (lexeme.type == Lexeme::Type::End) {
        if (ends.size() > 0) fail("'" + std::string(*(ends.end() - 1)) + "' is missing");
        return block;
      }
      if (lexeme.type == Lexeme::Type::Text) {
        statement.expressions.push_back(literal(Value(lexeme.text)));
      } else if (lexeme.type == Lexeme::Type::OpenPrint) {
        statement.expressions.push_back(in_.tuple());
        close();
      } else if (std::ranges::any_of(ends, [&](auto end) { return in_.at(end); })) {
        return block;
      } else {
        tag(statement);
        close();
      }
      block.push_back(std::move(statement));
    }
  }

  // The end of an opening tag, and what follows it.
  Block body(std::initializer_list<std::string_view> ends) {
    in_.accept(":");
    close();
    return statements(ends);
  }

  // A body that is rendered to a string, so that no `break` can leave it.
  Block enclosed_body(std::string_view end) {
    const int loops = std::exchange(loops_, 0);
    Block block = body({end});
    loops_ = loops;
    in_.expect(end);
    return block;
  }

  void tag(Statement& statement) {
    const std::string& name = in_.expect(Lexeme::Type::Name, "a tag's name");
    if (name == "if") return if_tag(statement);
    if (name == "for") return for_tag(statement);
    if (name == "set") return set_tag(statement);
    if (name == "macro") return macro_tag(statement);
    if (name == "generation") return captured(statement, block_output(), "endgeneration");
    if (name == "filter") return captured(statement, in_.filter(block_output()), "endfilter");
    if (name != "break" && name != "continue") fail("unexpected or unsupported tag '" + name + "'");
    if (loops_ == 0) fail("'" + name + "' is outside a loop");
    statement.type = name == "break" ? Type::Break : Type::Continue;
  }

  void if_tag(Statement& statement) {
    statement.type = Type::If;
    do {
      statement.expressions.push_back(in_.tuple());
      statement.blocks.push_back(body({"elif", "else", "endif"}));
    } while (in_.accept("elif"));
    if (in_.accept("else")) {
      statement.expressions.push_back(literal(Value(true)));
      statement.blocks.push_back(body({"endif"}));
    }
    in_.expect("endif");
  }

  void for_tag(Statement& statement) {
    statement.type = Type::For;
    statement.expressions.push_back(targets());
    in_.expect("in");
    statement.expressions.push_back(in_.disjunction());
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    ++loops_;
    statement.blocks.push_back(body({"else", "endfor"}));
    --loops_;
    if (in_.accept("else")) statement.blocks.push_back(body({"endfor"}));
    in_.expect("endfor");
  }

  void set_tag(Statement& statement) {
    statement.type = Type::Set;
    statement.expressions.push_back(targets());
    if (!in_.accept("=")) return captured(statement, block_output(), "endset");
    statement.expressions.push_back(in_.tuple());
  }

  void macro_tag(Statement& statement) {
    statement.type = Type::Macro;
    statement.expressions.push_back(name_as(Expression::Type::Variable));
    in_.expect("(");
    while (!in_.accept(")")) {
      Expression parameter = name_as(Expression::Type::Keyword);
      Expression otherwise =
          in_.accept("=") ? in_.expression() : literal(Value::undefined(parameter.name));
      statement.expressions.push_back(with_operand(std::move(parameter), std::move(otherwise)));
      if (!in_.at(")")) in_.expect(",");
    }
    statement.blocks.push_back(enclosed_body("endmacro"));
  }

  static Expression block_output() { return {.type = Expression::Type::BlockOutput}; }

  // Any further filters for `value`, then the body whose output it reads.
  void captured(Statement& statement, Expression value, std::string_view end) {
    while (in_.accept("|")) value = in_.filter(std::move(value));
    statement.expressions.push_back(std::move(value));
    statement.blocks.push_back(enclosed_body(end));
  }

  Expression name_as(Expression::Type type) {
    return named(type, in_.expect(Lexeme::Type::Name, "a name"));
  }

  // What can be assigned to: a variable, a namespace's attribute, or a tuple of those.
  Expression targets() {
    const Level level(in_.depth(), kMaxNesting);
    Expression first = target();
    if (!in_.at(",")) return first;
    Expression all = with_operand({.type = Expression::Type::Tuple}, std::move(first));
    while (in_.accept(",")) all = with_operand(std::move(all), target());
    return all;
  }

  Expression target() {
    if (in_.accept("(")) {
      Expression inner = targets();
      in_.expect(")");
      return inner;
    }
    Expression variable = name_as(Expression::Type::Variable);
    if (!in_.accept(".")) return variable;
    return with_operand(name_as(Expression::Type::Attribute), std::move(variable));
  }

  ExpressionParser in_;
  int loops_ = 0;
};

}  // namespace

Program parse(std::string_view source) { return Parser(source).run(); }

}  // namespace tessera::jinja
