#include "text/jinja/unknown_names.h"

#include "text/jinja/builtins.h"

namespace tessera::jinja {
namespace {

void collect(const Expression& expression, std::set<std::string>& names) {
  if (expression.type == Expression::Type::Filter && !is_filter(expression.name))
    names.insert("the filter '" + expression.name + "'");
  if (expression.type == Expression::Type::Test && !is_test(expression.name))
    names.insert("the test '" + expression.name + "'");
  for (const Expression& operand : expression.operands) collect(operand, names);
}

void collect(const Block& block, std::set<std::string>& names) {
  for (const Statement& statement : block) {
    for (const Expression& expression : statement.expressions) collect(expression, names);
    for (const Block& inner : statement.blocks) collect(inner, names);
  }
}

}  // namespace

std::set<std::string> unknown_names(const Program& program) {
  std::set<std::string> names;
  collect(program.body, names);
  return names;
}

}  // namespace tessera::jinja
