// Jinja's tests: what follows `is`.
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace tessera::jinja {
namespace {

using Self = const Value&;
using Args = const Arguments&;

template <Kind... Kinds>
bool is_kind(Self self, Args /*args*/) {
  return (self.is(Kinds) || ...);
}

template <Operator Op>
bool compare(Self self, Args args) {
  return apply(Op, self, args.get(0, "other")).truthy();
}

bool is_sequence(Self self, Args args) {
  return is_kind<Kind::Undefined, Kind::String, Kind::List, Kind::Dict>(self, args) &&
         self.flavor() != Flavor::Generator;
}

bool divides(const Value& divisor, Self self) {
  return apply(Operator::Modulo, self, divisor) == Value(0);
}

bool same_as(Self self, Args args) {
  const Value other = args.get(0, "other");
  return self.kind() == other.kind() && self == other;
}

template <MarkedText (*Same)(const MarkedText&), MarkedText (*Other)(const MarkedText&)>
bool has_case(Self self, Args /*args*/) {
  const MarkedText text = to_text(self);
  return Same(text).str() == text.str() && Other(text).str() != text.str();
}

constexpr Builtin<bool> kTests[] = {
    {"defined", [](Self self, Args) { return !self.is(Kind::Undefined); }},
    {"undefined", is_kind<Kind::Undefined>},
    {"none", is_kind<Kind::None>},
    {"string", is_kind<Kind::String>},
    {"mapping", is_kind<Kind::Dict>},
    {"boolean", is_kind<Kind::Bool>},
    {"integer", is_kind<Kind::Int>},
    {"float", is_kind<Kind::Float>},
    {"number", is_kind<Kind::Bool, Kind::Int, Kind::Float>},
    {"iterable", is_kind<Kind::Undefined, Kind::String, Kind::List, Kind::Dict>},
    {"sequence", is_sequence},
    {"true", [](Self self, Args) { return self.is(Kind::Bool) && self.truthy(); }},
    {"false", [](Self self, Args) { return self.is(Kind::Bool) && !self.truthy(); }},
    {"callable",
     [](Self self, Args) {
       return self.is(Kind::Undefined) || (self.is(Kind::Object) && self.object().callable());
     }},
    {"even", [](Self self, Args) { return divides(Value(2), self); }},
    {"odd", [](Self self, Args) { return apply(Operator::Modulo, self, Value(2)) == Value(1); }},
    {"divisibleby", [](Self self, Args args) { return divides(args.get(0, "num"), self); }},
    {"lower", has_case<lower, upper>},
    {"upper", has_case<upper, lower>},
    {"sameas", same_as},
    {"in", compare<Operator::In>},
    {"equalto", compare<Operator::Equal>},
    {"eq", compare<Operator::Equal>},
    {"==", compare<Operator::Equal>},
    {"ne", compare<Operator::NotEqual>},
    {"!=", compare<Operator::NotEqual>},
    {"lessthan", compare<Operator::Less>},
    {"lt", compare<Operator::Less>},
    {"<", compare<Operator::Less>},
    {"le", compare<Operator::LessEqual>},
    {"<=", compare<Operator::LessEqual>},
    {"greaterthan", compare<Operator::Greater>},
    {"gt", compare<Operator::Greater>},
    {">", compare<Operator::Greater>},
    {"ge", compare<Operator::GreaterEqual>},
    {">=", compare<Operator::GreaterEqual>},
};

}  // namespace

bool is_test(std::string_view name) { return find_builtin(kTests, name) != nullptr; }

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments) {
  const auto* test = find_builtin(kTests, name);
  if (test == nullptr) fail("no test named '" + std::string(name) + "'");
  return test->call(value, arguments);
}

}  // namespace tessera::jinja
