#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

namespace tessera::jinja {
namespace {

using Type = Expression::Type;

Expression node(Type type, Expression operand) {
  return with_operand({.type = type}, std::move(operand));
}

Expression node(Type type, Expression first, Expression second) {
  return with_operand(node(type, std::move(first)), std::move(second));
}

Expression binary(Operator op, Expression left, Expression right) {
  Expression result = node(Type::Binary, std::move(left), std::move(right));
  result.op = op;
  return result;
}

template <class T>
Expression number_literal(const std::string& text) {
  T number{};
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc())
    fail("the number " + text + " is out of range");
  return literal(Value(number));
}

}  // namespace

Expression literal(Value value) { return {.literal = std::move(value)}; }

Expression named(Type type, std::string name) { return {.type = type, .name = std::move(name)}; }

Expression with_operand(Expression parent, Expression operand) {
  int height = operand.height;
  const Level level(height, kMaxNesting);
  parent.height = std::max(parent.height, height);
  parent.operands.push_back(std::move(operand));
  return parent;
}

const Lexeme& ExpressionParser::peek(size_t ahead) const {
  return lexemes_[std::min(position_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& ExpressionParser::next() {
  const Lexeme& lexeme = peek();
  ++position_;
  return lexeme;
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.type == Lexeme::Type::Name || lexeme.type == Lexeme::Type::Symbol) &&
         lexeme.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) fail("expected '" + std::string(word) + "' before '" + peek().text + "'");
}

const std::string& ExpressionParser::expect(Lexeme::Type type, std::string_view description) {
  if (peek().type != type)
    fail("expected " + std::string(description) + " before '" + peek().text + "'");
  return next().text;
}

Expression ExpressionParser::tuple() {
  Expression first = expression();
  if (!at(",")) return first;
  Expression items = node(Type::Tuple, std::move(first));
  while (accept(",") && !at(")") && peek().type != Lexeme::Type::Close)
    items = with_operand(std::move(items), expression());
  return items;
}

Expression ExpressionParser::expression() {
  const Level level(depth_, kMaxNesting);
  Expression value = disjunction();
  while (accept("if")) {
    value = node(Type::Choice, std::move(value), disjunction());
    value = with_operand(std::move(value), accept("else") ? expression() : literal({}));
  }
  return value;
}

Expression ExpressionParser::disjunction() {
  Expression value = conjunction();
  while (accept("or")) value = node(Type::Or, std::move(value), conjunction());
  return value;
}

Expression ExpressionParser::conjunction() {
  Expression value = negation();
  while (accept("and")) value = node(Type::And, std::move(value), negation());
  return value;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Level level(depth_, kMaxNesting);
  return node(Type::Not, negation());
}

// A chain such as a < b < c is one Binary with more operands: each further one holds the next
// operator and its right side.
Expression ExpressionParser::comparison() {
  Expression value = sum();
  for (bool chained = false;; chained = true) {
    auto op = accept_operator({{"==", Operator::Equal},
                               {"!=", Operator::NotEqual},
                               {"<", Operator::Less},
                               {"<=", Operator::LessEqual},
                               {">", Operator::Greater},
                               {">=", Operator::GreaterEqual},
                               {"in", Operator::In}});
    if (!op && at("in", 1) && accept("not") && accept("in")) op = Operator::NotIn;
    if (!op) return value;
    value = chained ? with_operand(std::move(value), binary(*op, literal({}), sum()))
                    : binary(*op, std::move(value), sum());
  }
}

std::optional<Operator> ExpressionParser::accept_operator(Operators operators) {
  for (const auto& [symbol, op] : operators)
    if (accept(symbol)) return op;
  return std::nullopt;
}

Expression ExpressionParser::left_to_right(Operators operators,
                                           Expression (ExpressionParser::*operand)()) {
  Expression value = (this->*operand)();
  while (const auto op = accept_operator(operators))
    value = binary(*op, std::move(value), (this->*operand)());
  return value;
}

Expression ExpressionParser::sum() {
  return left_to_right({{"+", Operator::Add}, {"-", Operator::Subtract}},
                       &ExpressionParser::concatenation);
}

Expression ExpressionParser::concatenation() {
  return left_to_right({{"~", Operator::Concatenate}}, &ExpressionParser::product);
}

Expression ExpressionParser::product() {
  return left_to_right({{"*", Operator::Multiply},
                        {"/", Operator::Divide},
                        {"//", Operator::FloorDivide},
                        {"%", Operator::Modulo}},
                       &ExpressionParser::power);
}

Expression ExpressionParser::power() {
  return left_to_right({{"**", Operator::Power}}, &ExpressionParser::filtered);
}

Expression ExpressionParser::filtered() {
  Expression value = signed_value();
  while (at("|") || at("is"))
    value = next().text == "|" ? filter(std::move(value)) : test(std::move(value));
  return value;
}

Expression ExpressionParser::signed_value() {
  const auto sign = accept_operator({{"-", Operator::Subtract}, {"+", Operator::Add}});
  if (!sign) return postfix(primary());
  const Level level(depth_, kMaxNesting);
  return binary(*sign, literal(Value(0)), signed_value());
}

Expression ExpressionParser::filter(Expression value) {
  Expression call = named(Type::Filter, expect(Lexeme::Type::Name, "a filter's name"));
  call = with_operand(std::move(call), std::move(value));
  return accept("(") ? with_arguments(std::move(call)) : std::move(call);
}

Expression ExpressionParser::test(Expression value) {
  const bool negated = accept("not");
  Expression call = named(Type::Test, expect(Lexeme::Type::Name, "a test's name"));
  call = with_operand(std::move(call), std::move(value));
  const bool no_argument = peek().type == Lexeme::Type::Close || at("and") || at("or") ||
                           at("if") || at("else") ||
                           (peek().type == Lexeme::Type::Symbol && !at("[") && !at("{"));
  if (accept("(")) {
    call = with_arguments(std::move(call));
  } else if (!no_argument) {
    call = with_operand(std::move(call), postfix(primary()));
  }
  return negated ? node(Type::Not, std::move(call)) : std::move(call);
}

Expression ExpressionParser::postfix(Expression value) {
  while (true) {
    if (accept("(")) {
      value = with_arguments(node(Type::Call, std::move(value)));
    } else if (accept("[")) {
      value = subscript(std::move(value));
      expect("]");
    } else if (!accept(".")) {
      return value;
    } else if (peek().type == Lexeme::Type::Integer) {
      value = node(Type::Item, std::move(value), primary());
    } else {
      value = with_operand(named(Type::Attribute, expect(Lexeme::Type::Name, "a name")),
                           std::move(value));
    }
  }
}

Expression ExpressionParser::subscript(Expression value) {
  const auto bound = [&] { return at(":") || at("]") ? literal(Value::none()) : expression(); };
  Expression start = bound();
  if (!at(":")) return node(Type::Item, std::move(value), std::move(start));
  Expression slice = node(Type::Slice, std::move(value), std::move(start));
  for (int i = 0; i < 2; ++i)
    slice = with_operand(std::move(slice), accept(":") ? bound() : literal(Value::none()));
  return slice;
}

Expression ExpressionParser::with_arguments(Expression call) {
  while (!accept(")")) {
    if (peek().type == Lexeme::Type::Name && at("=", 1)) {
      Expression keyword = named(Type::Keyword, next().text);
      expect("=");
      call = with_operand(std::move(call), with_operand(std::move(keyword), expression()));
    } else {
      call = with_operand(std::move(call), expression());
    }
    if (!at(")")) expect(",");
  }
  return call;
}

Expression ExpressionParser::collection(Type type, std::string_view close) {
  Expression items{.type = type};
  while (!accept(close)) {
    items = with_operand(std::move(items), expression());
    if (type == Type::Dict) {
      expect(":");
      items = with_operand(std::move(items), expression());
    }
    if (!at(close)) expect(",");
  }
  return items;
}

Expression ExpressionParser::primary() {
  if (accept("[")) return collection(Type::List, "]");
  if (accept("{")) return collection(Type::Dict, "}");
  if (accept("(")) {
    Expression value = at(")") ? Expression{.type = Type::Tuple} : tuple();
    expect(")");
    return value;
  }
  if (accept("true") || accept("True")) return literal(Value(true));
  if (accept("false") || accept("False")) return literal(Value(false));
  if (accept("none") || accept("None")) return literal(Value::none());
  if (peek().type == Lexeme::Type::Integer) return number_literal<int64_t>(next().text);
  if (peek().type == Lexeme::Type::Float) return number_literal<double>(next().text);
  if (peek().type != Lexeme::Type::String)
    return named(Type::Variable, expect(Lexeme::Type::Name, "an expression"));
  std::string text;
  while (peek().type == Lexeme::Type::String) text += next().text;
  return literal(Value(text));
}

}  // namespace tessera::jinja
