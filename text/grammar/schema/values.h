// The rules for the values that meet one JSON schema.
//
// Whatever they match is valid, but they do not match all that is valid: unnamed properties, for
// one, come only where the schema expects some.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "text/grammar/schema/notation.h"
#include "text/grammar/schema/schema.h"

namespace tessera::grammar {

enum class KeyOrder : uint8_t { kSchema, kAny };

class Values {
 public:
  Values(const Json& root, Notation& notation, KeyOrder order);

  // Call one of these, once. They throw GrammarError, and return a viable rule.
  RuleId whole(Types types);
  // An object, as an element for each of its properties.
  RuleId tagged(const ArgumentTags& tags);
  RuleId keywords();  // An object, as the arguments of a call in Python.

 private:
  // member = key(NAME) value(SCHEMAS)
  struct ObjectSyntax {
    Brackets brackets;
    std::function<RuleId(std::string_view name)> named_key;
    std::function<RuleId(const Automaton& names)> unnamed_key;
    std::function<RuleId(const Schemas& schemas)> value;
  };
  using Request = std::pair<Schemas, Types>;  // One alternative, and the types wanted of it.

  RuleId arguments(const ObjectSyntax& syntax);
  RuleId finish(RuleId root);
  RuleId value(const Schemas& schemas, Types types = kAnyType);
  RuleId build(const Schemas& schemas, Types types);
  RuleId array(const Schemas& schemas);
  std::vector<Member> distinct_values(const Schemas& schemas);
  RuleId object(const Schemas& schemas, const ObjectSyntax& syntax);
  RuleId unnamed_member(const Schemas& schemas, const Automaton& keys, const ObjectSyntax& syntax);
  RuleId in_order(const std::vector<Member>& named, RuleId unnamed, int min, int max,
                  const Brackets& brackets);
  RuleId tagged_value(const Schemas& schemas, const ArgumentTags& tags);
  RuleId noted(RuleId rule, std::string_view keyword);

  const Json& root_;
  KeyOrder order_;
  Notation& notation_;
  Rules& rules_;
  Budget& budget_;
  Schema schema_;
  // A value's rule is handed out before it is built, which is how schemas can be recursive.
  std::map<Request, RuleId> known_;
  std::vector<const std::pair<const Request, RuleId>*> unbuilt_;
  std::string_view culprit_;  // The last keyword that left no value.
};

}  // namespace tessera::grammar
