#include "text/grammar/schema/schema.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "text/grammar/regex.h"
#include "text/grammar/rules.h"
#include "text/grammar/schema/formats.h"
#include "text/unicode.h"

namespace tessera::grammar {
namespace {

constexpr int kMaxReferences = 64;  // In a row, with no property or item between them.
constexpr int kDiscriminatorDepth = 2;

const std::string& text_of(const Json& string) { return string.get_ref<const std::string&>(); }

// Undoes the escapes of a URI and then those of a JSON pointer.
std::string unescape(std::string_view segment) {
  std::string text;
  for (size_t i = 0; i < segment.size(); ++i) {
    auto byte = static_cast<uint8_t>(segment[i]);
    const std::string_view code = segment.substr(i + 1, 2);
    if (byte == '%' && std::from_chars(code.begin(), code.end(), byte, 16).ptr == code.end())
      i += 2;
    text += static_cast<char>(byte);
  }
  for (size_t at = 0; (at = text.find('~', at)) != std::string::npos; ++at)
    text.replace(at, 2, text.compare(at, 2, "~1") == 0 ? "/" : "~");
  return text;
}

const Json* child(const Json& parent, const std::string& name) {
  size_t index = SIZE_MAX;
  std::from_chars(name.data(), name.data() + name.size(), index);
  return parent.is_array() && index < parent.size() ? &parent[index] : find(parent, name);
}

// Those of the first const or enum, which the other keywords may narrow. Nothing without either.
std::optional<std::vector<const Json*>> candidate_values(const Schemas& schemas) {
  if (const std::vector<const Json*> constants = each(schemas, "const"); !constants.empty())
    return std::vector{constants[0]};
  const std::vector<const Json*> lists = each(schemas, "enum");
  if (lists.empty()) return std::nullopt;
  std::vector<const Json*> values;
  for (const Json& value : *lists[0]) values.push_back(&value);
  return values;
}

Types possible_types(const Schemas& schemas, Budget& budget) {
  Types types = allowed_types(schemas);
  for (const Json* constant : each(schemas, "const")) types &= type_of(*constant);
  for (const Json* list : each(schemas, "enum")) {
    budget.spend(list->size() / 16);
    Types listed = 0;
    for (const Json& value : *list) listed |= type_of(value);
    types &= listed;
  }
  return types;
}

}  // namespace

const Json& Schema::resolve(const Json& reference) {
  const Json*& target = targets_[&reference];
  if (target != nullptr) return *target;
  std::string_view path = text_of(reference);
  if (path != "#" && !path.starts_with("#/"))
    refuse("$ref", fmt::format("must point into the schema, from \"#\", unlike {:.100?}", path));
  path.remove_prefix(1);
  const Json* found = &root_;
  while (found != nullptr && !path.empty()) {
    const std::string_view segment = path.substr(1, path.find('/', 1) - 1);
    path.remove_prefix(1 + segment.size());
    budget_.spend(found->size() / 16);
    found = child(*found, unescape(segment));
  }
  if (found == nullptr || !(found->is_object() || found->is_boolean()))
    refuse("$ref", fmt::format("points to no schema: {:.100?}", text_of(reference)));
  return *(target = found);
}

// Also checks the schemas that apply to the same value, as a cycle among those has no meaning.
void Schema::check(const Json& schema, int depth) {
  if (schema.is_boolean()) return;
  if (!schema.is_object()) throw GrammarError("a schema must be an object");
  const auto [entry, is_new] = checked_.try_emplace(&schema, false);
  if (entry->second) return;
  if (!is_new) refuse("$ref", "leads back to itself, with no property or item between");
  if (depth > kMaxReferences) refuse("$ref", "or 'allOf', 'anyOf' or 'oneOf' is nested too deeply");
  check_keywords(schema);
  if (const Json* reference = find(schema, "$ref")) check(resolve(*reference), depth + 1);
  for (const char* keyword : {"allOf", "anyOf", "oneOf"})
    if (const Json* parts = find(schema, keyword))
      for (const Json& part : *parts) check(part, depth + 1);
  entry->second = true;
}

std::vector<Schema::Way> Schema::ways(const Schemas& schemas) {
  for (const Json* schema : schemas) check(*schema, 0);
  std::vector<Way> done, forks{{.pending = {schemas.rbegin(), schemas.rend()}}};
  while (!forks.empty()) {
    Way way = std::move(forks.back());
    forks.pop_back();
    if (!follow(way, forks)) continue;
    std::erase_if(way.schemas, [](const Json* schema) { return !has_own_constraints(*schema); });
    done.push_back(std::move(way));
  }
  return done;
}

// False if the way has forked, or has met a schema that nothing satisfies.
bool Schema::follow(Way& way, std::vector<Way>& forks) {
  while (!way.pending.empty()) {
    const Json& next = *way.pending.back();
    way.pending.pop_back();
    budget_.spend(2 + (way.schemas.size() + next.size()) / 4);
    if (next.is_array()) {
      const bool exclusive = std::ranges::count(each(way.schemas, "oneOf"), &next) > 0;
      budget_.blame(exclusive ? "oneOf" : "anyOf");
      for (size_t chosen = next.size(); chosen-- > 0;) {
        Way& fork = forks.emplace_back(way);
        fork.pending.push_back(&next[chosen]);
        if (exclusive) fork.chosen.push_back({&next, &next[chosen]});
        budget_.spend(2 + (fork.pending.size() + fork.schemas.size() + fork.chosen.size()) / 4);
      }
      return false;
    }
    if (next.is_boolean() ? !next.get<bool>() : find(next, "not") != nullptr) return false;
    if (next.is_boolean() || std::ranges::count(way.schemas, &next) > 0) continue;
    way.schemas.push_back(&next);
    for (const char* keyword : {"oneOf", "anyOf"})
      if (const Json* branches = find(next, keyword)) way.pending.push_back(branches);
    if (const Json* parts = find(next, "allOf"))
      for (size_t i = parts->size(); i-- > 0;) way.pending.push_back(&(*parts)[i]);
    if (const Json* reference = find(next, "$ref")) way.pending.push_back(&resolve(*reference));
  }
  return true;
}

std::vector<Schemas> Schema::alternatives(const Schemas& schemas) {
  std::vector<Schemas> all;
  for (Way& way : ways(schemas)) {
    for (const Branch& branch : way.chosen)
      for (const Json* rival : rivals(way.schemas, branch))
        for (const Way& other : ways({rival}))
          if (!excludes(way.schemas, other.schemas, 0))
            refuse("oneOf",
                   "is supported only if types, listed values or required properties tell its "
                   "branches apart; 'anyOf' has no such limit");
    all.push_back(std::move(way.schemas));
  }
  return all;
}

const Schema::BranchIndex& Schema::index(const Json& one_of) {
  const auto [entry, is_new] = indices_.try_emplace(&one_of);
  BranchIndex& index = entry->second;
  if (!is_new) return index;
  for (const Json& branch : one_of) {
    for (const Way& way : ways({&branch})) {
      if (const auto values = candidate_values(way.schemas)) {
        for (const Json* value : *values) index.by_value[key_of(*value)].push_back(&branch);
      } else {
        index.unlisted.push_back(&branch);
      }
    }
  }
  return index;
}

// The other branches that a value written for the chosen one might meet.
Schemas Schema::rivals(const Schemas& written, const Branch& chosen) {
  Schemas found;
  if (const auto values = listed_values(written)) {
    const BranchIndex& branches = index(*chosen.one_of);
    found = branches.unlisted;
    for (const Json* value : *values) {
      const auto listing = branches.by_value.find(key_of(*value));
      if (listing == branches.by_value.end()) continue;
      budget_.spend(listing->second.size());
      found.insert(found.end(), listing->second.begin(), listing->second.end());
    }
  } else {
    for (const Json& branch : *chosen.one_of) found.push_back(&branch);
  }
  budget_.spend(found.size() / 4);
  std::ranges::sort(found);
  found.erase(std::unique(found.begin(), found.end()), found.end());
  std::erase(found, chosen.schema);
  return found;
}

// Whether it is plain that no value that is written for one set of schemas meets the other.
bool Schema::excludes(const Schemas& written, const Schemas& rival, int depth) {
  budget_.spend(8);
  const Types types = possible_types(rival, budget_);
  if (const auto values = listed_values(written))
    return std::ranges::none_of(*values, [&](const Json* value) {
      return (type_of(*value) & types) != 0 && is_listed(*value, rival);
    });
  const Types shared = intended_types(written) & types;
  return shared == 0 || (shared == kObject && depth < kDiscriminatorDepth &&
                         told_apart_by_property(written, rival, depth));
}

bool Schema::told_apart_by_property(const Schemas& written, const Schemas& rival, int depth) {
  for (const Schemas* side : {&rival, &written}) {
    for (const Json* names : each(*side, "required")) {
      for (const Json& name : *names) {
        const std::vector<Way> theirs = ways(property(rival, text_of(name)));
        const auto differs = [&](const Way& own) {
          return std::ranges::all_of(theirs, [&](const Way& other) {
            return excludes(own.schemas, other.schemas, depth + 1);
          });
        };
        if (std::ranges::all_of(ways(property(written, text_of(name))), differs)) return true;
      }
    }
  }
  return false;
}

std::string Schema::key_of(const Json& value) {
  std::string key = canonical(value);
  budget_.spend(1 + key.size() / 16);
  return key;
}

// Whether every enum and const of the schemas has the value.
bool Schema::is_listed(const Json& value, const Schemas& schemas) {
  const std::string key = key_of(value);
  const auto lists_it = [&](const Json* list) {
    const auto [entry, is_new] = enums_.try_emplace(list);
    if (is_new)
      for (const Json& listed : *list) entry->second.insert(key_of(listed));
    return entry->second.contains(key);
  };
  const auto is_it = [&](const Json* constant) { return key_of(*constant) == key; };
  return std::ranges::all_of(each(schemas, "enum"), lists_it) &&
         std::ranges::all_of(each(schemas, "const"), is_it);
}

std::optional<std::vector<const Json*>> Schema::listed_values(const Schemas& schemas) {
  auto values = candidate_values(schemas);
  if (!values) return std::nullopt;
  const bool one_source = each(schemas, "const").size() + each(schemas, "enum").size() == 1;

  const Types types = allowed_types(schemas);
  const NumberLimits limits = number_limits(schemas);
  std::vector<const Automaton*> sets;
  if ((types & kString) != 0) sets = patterns_and_formats(schemas);
  const size_t min_length = least(schemas, "minLength"), max_length = most(schemas, "maxLength");
  const auto fits = [&](const std::string& text) {
    const size_t length = count_characters(text);
    return min_length <= length && length <= max_length &&
           std::ranges::all_of(sets, [&](const Automaton* set) { return set->matches(text); });
  };
  budget_.blame("enum");
  budget_.spend(values->size() * (1 + sets.size()));
  std::erase_if(*values, [&](const Json* value) {
    const Types type = type_of(*value);
    if ((type & types) == 0 || (!one_source && !is_listed(*value, schemas))) return true;
    if (value->is_number()) return !meets(decimal_of(*value), limits, budget_);
    if (value->is_string()) return !fits(text_of(*value));
    if (const std::string_view keyword = constraint_on(schemas, type); !keyword.empty())
      refuse(keyword, "is not supported beside an 'enum' or 'const' of arrays or objects");
    return false;
  });
  return values;
}

const Automaton& Schema::pattern(std::string_view source) {
  budget_.blame("pattern");
  const auto known = patterns_.find(source);
  if (known != patterns_.end()) return known->second;
  return patterns_.emplace(source, matching(source, budget_)).first->second;
}

std::vector<const Automaton*> Schema::patterns_and_formats(const Schemas& schemas) {
  std::vector<const Automaton*> sets;
  for (const Json* source : each(schemas, "pattern")) sets.push_back(&pattern(text_of(*source)));
  for (const Json* name : each(schemas, "format"))
    if (const Automaton* format = format_strings(text_of(*name))) sets.push_back(format);
  return sets;
}

Automaton Schema::strings(const Schemas& schemas) {
  budget_.blame("minLength");
  Automaton all = Automaton::at_least(least(schemas, "minLength"), budget_);
  const std::vector<const Automaton*> sets = patterns_and_formats(schemas);
  if (!sets.empty()) budget_.blame(each(schemas, "pattern").empty() ? "format" : "pattern");
  for (const Automaton* set : sets) all = all.both(*set, budget_);
  return all;
}

Automaton Schema::keys(const Schemas& schemas) {
  Automaton all = Automaton::nothing();
  for (const Schemas& way : alternatives(each(schemas, "propertyNames"))) {
    if ((allowed_types(way) & kString) == 0) continue;
    Automaton some = strings(way);
    if (const auto values = listed_values(way)) {
      std::vector<std::string_view> names;
      for (const Json* value : *values)
        if (value->is_string()) names.push_back(text_of(*value));
      some = exactly(names, budget_);
    }
    budget_.blame("propertyNames");
    if (const int max = most(way, "maxLength"); max != kUnlimited)
      some = some.without(Automaton::at_least(max + 1, budget_), budget_);
    all = all.either(some, budget_);
  }
  return all;
}

Schemas Schema::property(const Schemas& schemas, std::string_view name) {
  return property(schemas, name,
                  [&](std::string_view source) { return pattern(source).matches(name); });
}

Schemas Schema::property(const Schemas& schemas, std::optional<std::string_view> name,
                         const Matches& matches) {
  Schemas found;
  for (const Json* schema : schemas) {
    const size_t before = found.size();
    if (const Json* named = find(*schema, "properties"); named != nullptr && name) {
      budget_.spend(named->size() / 32);
      if (const Json* own = find(*named, *name)) found.push_back(own);
    }
    if (const Json* patterns = find(*schema, "patternProperties")) {
      budget_.spend(patterns->size());
      for (const auto& [source, own] : patterns->get_ref<const Json::object_t&>())
        if (matches(source)) found.push_back(&own);
    }
    const Json* const others = find(*schema, "additionalProperties");
    if (found.size() == before && others != nullptr) found.push_back(others);
  }
  budget_.spend(schemas.size());
  return found;
}

}  // namespace tessera::grammar
