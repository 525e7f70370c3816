// The part of Values that builds arrays.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "text/grammar/schema/unordered.h"
#include "text/grammar/schema/values.h"

namespace tessera::grammar {
namespace {

constexpr size_t kMaxUniqueIntegers = 1024;  // In one range.

// Draft 2020-12 has prefixItems and items, where earlier ones have an array of items and
// additionalItems.
struct Items {
  explicit Items(const Json& schema)
      : leading(find(schema, "prefixItems")), rest(find(schema, "items")) {
    if (rest == nullptr || !rest->is_array()) return;
    if (leading != nullptr) refuse("items", "must be one schema beside 'prefixItems'");
    leading = std::exchange(rest, find(schema, "additionalItems"));
  }

  int leading_count() const { return leading != nullptr ? static_cast<int>(leading->size()) : 0; }

  const Json* leading;
  const Json* rest;
};

Schemas item_schemas(const Schemas& schemas, int index) {
  Schemas found;
  for (const Json* schema : schemas) {
    const Items items(*schema);
    const Json* const own = index < items.leading_count() ? &(*items.leading)[index] : items.rest;
    if (own != nullptr) found.push_back(own);
  }
  return found;
}

bool wants_unique_items(const Schemas& schemas) {
  return std::ranges::any_of(each(schemas, "uniqueItems"),
                             [](const Json* flag) { return flag->get<bool>(); });
}

[[noreturn]] void refuse_unlisted_items() {
  refuse("uniqueItems", fmt::format("is supported only if the items can be listed: by 'enum' or "
                                    "'const', or as booleans, null or a range of up to {} integers",
                                    kMaxUniqueIntegers));
}

}  // namespace

RuleId Values::array(const Schemas& schemas) {
  const Brackets& brackets = notation_.array();
  const int min = least(schemas, "minItems");
  int max = most(schemas, "maxItems"), leading = 0;
  for (const Json* schema : schemas) leading = std::max(leading, Items(*schema).leading_count());
  const Schemas rest = item_schemas(schemas, leading);
  if (leading > 0 && rest.empty()) max = std::min(max, std::max(leading, min));  // A tuple.
  if (min > max) return Rules::kNever;
  if (max == 0) return rules_.sequence({brackets.open, brackets.close});
  if (max > 1 && wants_unique_items(schemas)) {
    if (leading > 0) refuse("uniqueItems", "is not supported for a tuple");
    return unordered(rules_, distinct_values(rest), min, max, brackets);
  }

  // From the back: `tail` is what may follow the first `count` items.
  int count = std::min(std::max(leading, 1), max);
  const RuleId close = rules_.sequence({brackets.after_last, brackets.close});
  const RuleId another = rules_.sequence({brackets.between, value(rest)});
  budget_.blame("minItems");
  RuleId tail = rules_.sequence(
      {rules_.repeat(another, std::max(min - count, 0), max == kUnlimited ? max : max - count),
       close});
  while (count-- > 0) {
    const RuleId more = rules_.sequence({count == 0 ? brackets.before_first : brackets.between,
                                         value(item_schemas(schemas, count)), tail});
    tail = count < min ? more : rules_.choice({more, count == 0 ? brackets.close : close});
  }
  return rules_.sequence({brackets.open, tail});
}

// A member for each value that meets the schemas, however many times they list it.
std::vector<Member> Values::distinct_values(const Schemas& schemas) {
  std::vector<Member> members;
  std::set<std::string> seen;  // See `canonical`.
  const auto add_plain = [&](const std::string& text) {
    if (seen.insert(text).second) members.push_back({rules_.text(text)});
  };
  for (const Schemas& way : schema_.alternatives(schemas)) {
    if (const auto values = schema_.listed_values(way)) {
      for (const Json* value : *values)
        if (seen.insert(schema_.key_of(*value)).second)
          members.push_back({notation_.constant(*value)});
      continue;
    }
    const Types types = intended_types(way);
    if ((types & ~(kNull | kBoolean | kInteger)) != 0) refuse_unlisted_items();
    if ((types & kNull) != 0) add_plain("null");
    if ((types & kBoolean) != 0)
      for (const char* text : {"true", "false"}) add_plain(text);
    if ((types & kInteger) != 0) {
      const auto integers = list_integers(number_limits(way), kMaxUniqueIntegers, budget_);
      if (!integers) refuse_unlisted_items();
      std::ranges::for_each(*integers, add_plain);
    }
  }
  budget_.blame("uniqueItems");
  return members;
}

}  // namespace tessera::grammar
