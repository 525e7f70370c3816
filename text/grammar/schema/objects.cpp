// The part of Values that builds objects.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "text/grammar/regex.h"
#include "text/grammar/schema/unordered.h"
#include "text/grammar/schema/values.h"

namespace tessera::grammar {
namespace {

// The keys under a keyword such as `properties`, in order and once each.
std::vector<std::string_view> keys_under(const Schemas& schemas, std::string_view keyword) {
  std::vector<std::string_view> keys;
  std::set<std::string_view> seen;
  for (const Json* object : each(schemas, keyword))
    for (const auto& member : object->get_ref<const Json::object_t&>())
      if (seen.insert(member.first).second) keys.emplace_back(member.first);
  return keys;
}

std::set<std::string_view> required_names(const Schemas& schemas) {
  std::set<std::string_view> names;
  for (const Json* list : each(schemas, "required"))
    for (const Json& name : *list) names.emplace(name.get_ref<const std::string&>());
  return names;
}

std::vector<std::string_view> property_names(const Schemas& schemas) {
  std::vector<std::string_view> names = keys_under(schemas, "properties");
  std::set<std::string_view> only_required = required_names(schemas);
  for (const std::string_view name : names) only_required.erase(name);
  names.insert(names.end(), only_required.begin(), only_required.end());
  return names;
}

// A schema that lists its keys allows others by default, but its author does not expect any.
bool expects_other_keys(const Schemas& schemas) {
  const std::vector<const Json*> others = each(schemas, "additionalProperties");
  if (others.empty())
    return each(schemas, "properties").empty() && each(schemas, "patternProperties").empty();
  return std::ranges::all_of(
      others, [](const Json* other) { return !other->is_boolean() || other->get<bool>(); });
}

// Keys that match the same of patternProperties' patterns.
struct KeyClass {
  Automaton keys;
  std::set<std::string_view> patterns;
};

}  // namespace

RuleId Values::object(const Schemas& schemas, const ObjectSyntax& syntax) {
  const std::vector<std::string_view> names = property_names(schemas);
  const std::set<std::string_view> required = required_names(schemas);
  const Automaton keys = schema_.keys(schemas);

  std::vector<Member> named;
  for (const std::string_view name : names) {
    budget_.blame("properties");
    const RuleId key =
        keys.matches(name) ? syntax.named_key(name) : noted(Rules::kNever, "propertyNames");
    named.push_back({rules_.sequence({key, syntax.value(schema_.property(schemas, name))}),
                     required.contains(name)});
  }
  RuleId unnamed = Rules::kNever;
  if (expects_other_keys(schemas) || !each(schemas, "patternProperties").empty()) {
    budget_.blame("additionalProperties");
    unnamed = unnamed_member(schemas, keys.without(exactly(names, budget_), budget_), syntax);
  }
  const int min = least(schemas, "minProperties"), max = most(schemas, "maxProperties");
  if (min > std::ssize(names) + 1 && unnamed != Rules::kNever)
    refuse("minProperties", "is supported only if it asks for at most one unnamed property");
  const std::string_view limit = min > 0 ? "minProperties" : "maxProperties";
  const bool counted = min > 0 || max != kUnlimited;
  budget_.blame(counted ? limit : "properties");
  RuleId rule = Rules::kNever;
  if (order_ == KeyOrder::kSchema || named.empty()) {
    rule = in_order(named, unnamed, min, max, syntax.brackets);
  } else {
    named.push_back({.rule = unnamed, .repeats = true});
    rule = unordered(rules_, named, min, max, syntax.brackets);
  }
  return noted(rule, counted ? limit : "");
}

RuleId Values::unnamed_member(const Schemas& schemas, const Automaton& keys,
                              const ObjectSyntax& syntax) {
  std::vector<KeyClass> classes{{keys, {}}};
  for (const std::string_view source : keys_under(schemas, "patternProperties")) {
    const Automaton& pattern = schema_.pattern(source);
    budget_.blame("patternProperties");
    for (KeyClass& whole : std::exchange(classes, {})) {
      budget_.spend(whole.patterns.size());
      KeyClass matching{whole.keys.both(pattern, budget_), whole.patterns};
      matching.patterns.insert(source);
      whole.keys = whole.keys.without(pattern, budget_);
      for (KeyClass* part : {&whole, &matching})
        if (!part->keys.empty()) classes.push_back(std::move(*part));
    }
  }
  std::vector<RuleId> options;
  for (const KeyClass& kind : classes) {
    if (kind.patterns.empty() && !expects_other_keys(schemas)) continue;
    const auto matches = [&kind](std::string_view source) {
      return kind.patterns.contains(source);
    };
    options.push_back(
        rules_.sequence({syntax.unnamed_key(kind.keys),
                         syntax.value(schema_.property(schemas, std::nullopt, matches))}));
  }
  return rules_.choice(std::move(options));
}

// From the back: tails[n] is what may follow once n members are written. Without a maximum, counts
// past the minimum are all alike.
RuleId Values::in_order(const std::vector<Member>& named, RuleId unnamed, int min, int max,
                        const Brackets& brackets) {
  const auto size = static_cast<int>(named.size());
  const int top = std::min(max == kUnlimited ? std::max(min, 1) : max, size);
  const auto lead = [&](int count) {
    return count == 0 ? brackets.before_first : brackets.between;
  };
  const RuleId close = rules_.sequence({brackets.after_last, brackets.close});
  const RuleId another = rules_.sequence({brackets.between, unnamed});

  std::vector<RuleId> tails(top + 1);
  for (int count = 0; count <= top; ++count) {
    const RuleId done = count == 0 ? brackets.close : close;
    // An unnamed key may be written twice, so only the first is sure to count.
    const RuleId others = rules_.repeat(another, 0, max == kUnlimited ? max : max - count - 1);
    const RuleId more = rules_.sequence({lead(count), unnamed, others, close});
    tails[count] = rules_.choice(
        {count >= min ? done : Rules::kNever, count + 1 >= min ? more : Rules::kNever});
  }
  for (int index = size; index-- > 0;) {
    for (int count = 0; count <= std::min(index, top); ++count) {
      budget_.spend(1);
      const RuleId next = count < max ? tails[std::min(count + 1, top)] : Rules::kNever;
      const RuleId written = rules_.sequence({lead(count), named[index].rule, next});
      tails[count] = named[index].required ? written : rules_.choice({written, tails[count]});
    }
  }
  return rules_.sequence({brackets.open, tails[0]});
}

}  // namespace tessera::grammar
