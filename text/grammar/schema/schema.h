// What a JSON schema means, apart from how values are written.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/automaton.h"
#include "text/grammar/schema/keywords.h"

namespace tessera::grammar {

// Subschemas are checked as they are reached, so any call may throw GrammarError.
class Schema {
 public:
  Schema(const Json& root, Budget& budget) : root_(root), budget_(budget) {}

  // The ways in which all of `schemas` can hold. In each, $ref, allOf, anyOf and oneOf have been
  // followed, and only the schemas' own keywords are left to meet. The functions below take one.
  std::vector<Schemas> alternatives(const Schemas& schemas);

  // The values that enum and const leave, of those that meet the other keywords. Nothing if the
  // schemas list none.
  std::optional<std::vector<const Json*>> listed_values(const Schemas& schemas);

  // `canonical`, at the budget's cost.
  std::string key_of(const Json& value);

  // By pattern, format and minLength. Counting up to maxLength is cheaper outside an automaton.
  Automaton strings(const Schemas& schemas);
  // By propertyNames.
  Automaton keys(const Schemas& schemas);
  const Automaton& pattern(std::string_view source);

  // What holds for the value of a named property, or of an unnamed one whose key `matches` tells
  // of.
  using Matches = std::function<bool(std::string_view pattern)>;
  Schemas property(const Schemas& schemas, std::string_view name);
  Schemas property(const Schemas& schemas, std::optional<std::string_view> name,
                   const Matches& matches);

 private:
  struct Branch {
    const Json* one_of;
    const Json* schema;
  };
  // An alternative in the making.
  struct Way {
    std::vector<const Json*> pending;  // Schemas, and arrays of them to choose from.
    Schemas schemas;
    std::vector<Branch> chosen;  // From each oneOf.
  };
  // The branches of a oneOf, so that a constant need not be compared with every other.
  struct BranchIndex {
    std::map<std::string, Schemas> by_value;  // Those that list their values. See `canonical`.
    Schemas unlisted;
  };

  std::vector<Way> ways(const Schemas& schemas);
  bool follow(Way& way, std::vector<Way>& forks);
  void check(const Json& schema, int depth);
  const Json& resolve(const Json& reference);
  const BranchIndex& index(const Json& one_of);
  Schemas rivals(const Schemas& written, const Branch& chosen);
  bool is_listed(const Json& value, const Schemas& schemas);
  std::vector<const Automaton*> patterns_and_formats(const Schemas& schemas);
  bool excludes(const Schemas& written, const Schemas& rival, int depth);
  bool told_apart_by_property(const Schemas& written, const Schemas& rival, int depth);

  const Json& root_;
  Budget& budget_;
  std::map<const Json*, bool> checked_;  // False while it is being checked.
  std::map<const Json*, const Json*> targets_;
  std::map<const Json*, BranchIndex> indices_;
  std::map<const Json*, std::set<std::string>> enums_;  // Their values: see `canonical`.
  std::map<std::string_view, Automaton> patterns_;
};

}  // namespace tessera::grammar
