// Recursive descent over Jinja's expressions.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace tessera::jinja {

class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  const Lexeme& peek(size_t ahead = 0) const;
  const Lexeme& next();
  // `word` is a name or a symbol.
  bool at(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const std::string& expect(Lexeme::Type type, std::string_view description);

  // From the loosest binding to the tightest.
  Expression tuple();  // One expression, or several with commas between.
  Expression expression();
  Expression disjunction();
  Expression postfix(Expression value);
  Expression primary();

  // A filter's name and arguments, applied to `value`.
  Expression filter(Expression value);

  int& depth() { return depth_; }

 private:
  using Operators = std::initializer_list<std::pair<std::string_view, Operator>>;

  Expression conjunction();
  Expression negation();
  Expression comparison();
  std::optional<Operator> accept_operator(Operators operators);
  Expression left_to_right(Operators operators, Expression (ExpressionParser::*operand)());
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression signed_value();
  Expression test(Expression value);
  Expression subscript(Expression value);
  Expression with_arguments(Expression call);
  Expression collection(Expression::Type type, std::string_view close);

  std::vector<Lexeme> lexemes_;
  size_t position_ = 0;
  int depth_ = 0;
};

Expression literal(Value value);
Expression named(Expression::Type type, std::string name);
Expression with_operand(Expression parent, Expression operand);

}  // namespace tessera::jinja
