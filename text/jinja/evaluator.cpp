#include "text/jinja/evaluator.h"

#include <algorithm>
#include <optional>
#include <span>

#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"
#include "text/jinja/print.h"

namespace tessera::jinja {
namespace {

// The template has one, and so has each turn of a loop and each call of a macro.
struct Scope {
  std::shared_ptr<Scope> parent;
  std::vector<std::pair<std::string_view, Value>> variables;  // Names outlive the rendering.

  Value* find(std::string_view name) {
    Budget::spend(variables.size() / 8);
    for (auto& variable : variables)
      if (variable.first == name) return &variable.second;
    return nullptr;
  }

  void set(std::string_view name, Value value) {
    if (Value* variable = find(name)) {
      *variable = std::move(value);
    } else {
      variables.emplace_back(name, std::move(value));
    }
  }
};

using ScopePtr = std::shared_ptr<Scope>;

ScopePtr inside(ScopePtr parent) { return std::make_shared<Scope>(Scope{std::move(parent)}); }

struct Namespace : Object {
  Dict attributes;

  Value attribute(std::string_view name) const override {
    const Value* value = find(attributes, name);
    return value != nullptr ? *value : Value::undefined(name);
  }
};

struct Loop : Object {
  Value items;
  size_t index = 0;

  Value attribute(std::string_view name) const override {
    const List& all = items.list();
    if (name == "index0") return Value(index);
    if (name == "index") return Value(index + 1);
    if (name == "first") return Value(index == 0);
    if (name == "last") return Value(index + 1 == all.size());
    if (name == "length") return Value(all.size());
    if (name == "revindex") return Value(all.size() - index);
    if (name == "revindex0") return Value(all.size() - index - 1);
    if (name == "previtem" && index > 0) return all[index - 1];
    if (name == "nextitem" && index + 1 < all.size()) return all[index + 1];
    if (name != "cycle") return Value::undefined(name);
    return make_function([turn = index](const Arguments& arguments) {
      if (arguments.positional.empty()) fail("loop.cycle needs values");
      return arguments.positional[turn % arguments.positional.size()];
    });
  }
};

enum class Flow : uint8_t { Next, Break, Continue };

class Evaluator {
 public:
  Evaluator() = default;
  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;

  // Namespaces are the only values that can form a cycle or an endless chain.
  ~Evaluator() {
    for (const auto& space : namespaces_) space->attributes.clear();
  }

  MarkedText capture(const Block& block, const ScopePtr& scope) {
    MarkedText out;
    run(block, scope, out);
    return out;
  }

  int line() const { return line_; }

 private:
  Flow run(const Block& block, const ScopePtr& scope, MarkedText& out) {
    const Level level(depth_, kMaxDepth);
    for (const Statement& statement : block)
      if (const Flow flow = run(statement, scope, out); flow != Flow::Next) return flow;
    return Flow::Next;
  }

  Flow run(const Statement& statement, const ScopePtr& scope, MarkedText& out) {
    using Type = Statement::Type;
    line_ = statement.line;
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.type) {
      case Type::Print: append(out, to_text(value_of(statement, scope))); break;
      case Type::Set: bind(expressions[0], value_of(statement, scope), scope); break;
      case Type::Macro: scope->set(expressions[0].name, define_macro(statement, scope)); break;
      case Type::For: return run_loop(statement, scope, out);
      case Type::Break: return Flow::Break;
      case Type::Continue: return Flow::Continue;
      case Type::If:
        for (size_t i = 0; i < expressions.size(); ++i)
          if (evaluate(expressions[i], scope).truthy()) return run(statement.blocks[i], scope, out);
    }
    return Flow::Next;
  }

  Value value_of(const Statement& statement, const ScopePtr& scope) {
    if (!statement.blocks.empty())
      block_output_ = Value(capture(statement.blocks[0], inside(scope)));
    return evaluate(statement.expressions.back(), scope);
  }

  void bind(const Expression& target, const Value& value, const ScopePtr& scope) {
    if (target.type == Expression::Type::Variable) return scope->set(target.name, value);
    if (target.type == Expression::Type::Attribute) {
      const Value owner = evaluate(target.operands[0], scope);
      auto* space = dynamic_cast<Namespace*>(&owner.object());
      if (space == nullptr) owner.reject("a namespace");
      return assign(space->attributes, Value(target.name), value);
    }
    const List parts = value.items();
    if (parts.size() != target.operands.size())
      fail("cannot unpack " + std::to_string(parts.size()) + " values into " +
           std::to_string(target.operands.size()) + " names");
    for (size_t i = 0; i < parts.size(); ++i) bind(target.operands[i], parts[i], scope);
  }

  Value loop_items(const Statement& statement, const ScopePtr& scope) {
    Value source = evaluate(statement.expressions[1], scope);
    const bool filtered = statement.expressions.size() > 2;
    if (!filtered) return source.is(Kind::List) ? source : Value(source.items());
    List items = source.items();
    const ScopePtr trial = inside(scope);
    std::erase_if(items, [&](const Value& item) {
      bind(statement.expressions[0], item, trial);
      return !evaluate(statement.expressions[2], trial).truthy();
    });
    return Value(std::move(items));
  }

  Flow run_loop(const Statement& statement, const ScopePtr& scope, MarkedText& out) {
    const auto loop = std::make_shared<Loop>();
    loop->items = loop_items(statement, scope);
    const List& items = loop->items.list();
    const Value loop_variable(loop, loop->items);
    const ScopePtr turn = inside(scope);
    bool completed_a_turn = false;
    for (size_t i = 0; i < items.size(); ++i) {
      Budget::spend(1);
      loop->index = i;
      turn->variables.clear();
      turn->set("loop", loop_variable);
      bind(statement.expressions[0], items[i], turn);
      const Flow flow = run(statement.blocks[0], turn, out);
      if (flow == Flow::Break) break;
      completed_a_turn |= flow == Flow::Next;
    }
    if (completed_a_turn || statement.blocks.size() < 2) return Flow::Next;
    return run(statement.blocks[1], inside(scope), out);
  }

  // The scope holds the macro, so the macro must not hold the scope.
  Value define_macro(const Statement& macro, const ScopePtr& scope) {
    return make_function([this, &macro, home = std::weak_ptr(scope)](const Arguments& arguments) {
      if (home.expired()) fail("a macro is called outside the block that defined it");
      const ScopePtr local = inside(home.lock());
      const int caller = line_;
      bind_parameters(macro, arguments, local);
      Value result(capture(macro.blocks[0], local));
      line_ = caller;
      return result;
    });
  }

  void bind_parameters(const Statement& macro, const Arguments& arguments, const ScopePtr& local) {
    const auto parameters = std::span(macro.expressions).subspan(1);
    size_t used = 0;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const std::string& name = parameters[i].name;
      const bool given = i < arguments.positional.size() || find(arguments.named, name) != nullptr;
      local->set(name, given ? arguments.get(i, name) : evaluate(parameters[i], local));
      used += given ? 1 : 0;
    }
    if (used < arguments.positional.size() + arguments.named.size())
      fail("the macro '" + macro.expressions[0].name + "' does not take these arguments");
  }

  Value look_up(std::string_view name, const ScopePtr& innermost) {
    for (Scope* scope = innermost.get(); scope != nullptr; scope = scope->parent.get())
      if (const Value* value = scope->find(name)) return *value;
    if (name != "namespace") return find_global(name).value_or(Value::undefined(name));
    return make_function([this](const Arguments& arguments) {
      Budget::spend(16);  // It stays in memory to the end.
      const auto space = namespaces_.emplace_back(std::make_shared<Namespace>());
      space->attributes = make_dict(arguments);
      return Value(space, {});
    });
  }

  // A call's operands after the first.
  Arguments arguments_of(const Expression& call, const ScopePtr& scope) {
    Arguments arguments;
    for (const Expression& argument : std::span(call.operands).subspan(1)) {
      if (argument.type == Expression::Type::Keyword) {
        arguments.named.emplace_back(Value(argument.name), evaluate(argument, scope));
      } else {
        arguments.positional.push_back(evaluate(argument, scope));
      }
    }
    return arguments;
  }

  List evaluate_all(const Expression& parent, const ScopePtr& scope) {
    List values;
    for (const Expression& operand : parent.operands) values.push_back(evaluate(operand, scope));
    return values;
  }

  Value evaluate_dict(const Expression& dict, const ScopePtr& scope) {
    const List parts = evaluate_all(dict, scope);
    Dict entries;
    for (size_t i = 0; i < parts.size(); i += 2) assign(entries, parts[i], parts[i + 1]);
    return Value(std::move(entries));
  }

  Value evaluate_binary(const Expression& binary, const Value& left, const ScopePtr& scope) {
    Value right = evaluate(binary.operands[1], scope);
    Value result = apply(binary.op, left, right);
    for (const Expression& link : std::span(binary.operands).subspan(2)) {  // a < b < c
      if (!result.truthy()) break;
      const Value middle = std::exchange(right, evaluate(link.operands[1], scope));
      result = apply(link.op, middle, right);
    }
    return result;
  }

  // ns.list.append(x) and ns.list.pop(i), with which Kimi-K2's templates keep a queue. Values stay
  // immutable: the namespace gets a new list. Nothing for any other call.
  std::optional<Value> change_list(const Expression& call, const ScopePtr& scope) {
    using Type = Expression::Type;
    const Expression& method = call.operands[0];
    if (method.type != Type::Attribute || (method.name != "append" && method.name != "pop") ||
        method.operands[0].type != Type::Attribute)
      return std::nullopt;
    const Expression& target = method.operands[0];
    const Value argument = arguments_of(call, scope).get(0, "", Value(-1));
    List list = evaluate(target, scope).list();
    Value result = Value::none();
    if (method.name == "append") {
      append(list, argument);
    } else {
      const int64_t at = argument.integer() + (argument.integer() < 0 ? std::ssize(list) : 0);
      if (at < 0 || at >= std::ssize(list)) fail("the list has no such item to pop");
      result = list[at];
      list.erase(list.begin() + at);
    }
    bind(target, Value(std::move(list)), scope);
    return result;
  }

  Value evaluate(const Expression& expression, const ScopePtr& scope) {
    using Type = Expression::Type;
    const Level level(depth_, kMaxDepth);
    Budget::spend(1);
    const auto operand = [&](size_t i) { return evaluate(expression.operands[i], scope); };
    switch (expression.type) {
      case Type::Literal: return expression.literal;
      case Type::Variable: return look_up(expression.name, scope);
      case Type::BlockOutput: return block_output_;
      case Type::List: return Value(evaluate_all(expression, scope));
      case Type::Tuple: return Value(evaluate_all(expression, scope), Flavor::Tuple);
      case Type::Dict: return evaluate_dict(expression, scope);
      case Type::Choice: return operand(operand(1).truthy() ? 0 : 2);
      case Type::Call:
        if (std::optional<Value> result = change_list(expression, scope)) return *result;
        break;
      default: break;
    }
    Value first = operand(0);
    switch (expression.type) {
      case Type::Attribute: return get_attribute(first, expression.name);
      case Type::Item: return get_item(first, operand(1));
      case Type::Slice: return get_slice(first, operand(1), operand(2), operand(3));
      case Type::Call: return first.object().call(arguments_of(expression, scope));
      case Type::Filter:
        return apply_filter(expression.name, first, arguments_of(expression, scope));
      case Type::Test:
        return Value(apply_test(expression.name, first, arguments_of(expression, scope)));
      case Type::Not: return Value(!first.truthy());
      case Type::And: return first.truthy() ? operand(1) : first;
      case Type::Or: return first.truthy() ? first : operand(1);
      case Type::Binary: return evaluate_binary(expression, first, scope);
      default: return first;
    }
  }

  std::vector<std::shared_ptr<Namespace>> namespaces_;
  Value block_output_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

MarkedText render(const Program& program, const Dict& variables) {
  const ScopePtr globals = inside(nullptr);
  for (const auto& [name, value] : variables) globals->variables.emplace_back(name.str(), value);
  const Budget budget;
  Evaluator evaluator;
  try {
    return evaluator.capture(program.body, globals);
  } catch (const TemplateRaised&) {
    throw;
  } catch (const TemplateError& error) {
    fail_at(evaluator.line(), error.what());
  }
}

}  // namespace tessera::jinja
