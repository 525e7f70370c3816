#include "text/grammar/schema/keywords.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/grammar/rules.h"

namespace tessera::grammar {
namespace {

constexpr int kMaxConstantDepth = 64;

// Those of OpenAPI and schemars, which say nothing of strings.
constexpr std::string_view kNumberFormats[] = {"float", "double", "int",    "int8",
                                               "int16", "int32",  "int64",  "uint",
                                               "uint8", "uint16", "uint32", "uint64"};

constexpr std::pair<std::string_view, Types> kTypeNames[] = {
    {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kNumber},
    {"string", kString}, {"array", kArray},     {"object", kObject}};

// 0 if it is no type's name.
Types named_type(const Json& name) {
  for (const auto& [spelling, types] : kTypeNames)
    if (name.is_string() && name.get_ref<const std::string&>() == spelling) return types;
  return 0;
}

bool all_items(const Json& list, bool (*holds)(const Json&)) {
  return std::all_of(list.begin(), list.end(), holds);
}

bool is_schema(const Json& value) { return value.is_object() || value.is_boolean(); }
bool is_string(const Json& value) { return value.is_string(); }
bool is_type(const Json& value) { return named_type(value) != 0; }

// What a keyword's value has to be.
struct Form {
  bool (*fits)(const Json&);
  std::string_view complaint;
};

constexpr Form kAnything{[](const Json&) { return true; }, ""};
constexpr Form kUnsupported{[](const Json&) { return false; }, "is not supported"};
constexpr Form kText{is_string, "must be a string"};
constexpr Form kList{[](const Json& v) { return v.is_array(); }, "must be an array"};
constexpr Form kNames{[](const Json& v) { return v.is_array() && all_items(v, is_string); },
                      "must be an array of strings"};
constexpr Form kSchema{is_schema, "must be a schema"};
constexpr Form kSchemaList{[](const Json& v) { return v.is_array() && all_items(v, is_schema); },
                           "must be an array of schemas"};
constexpr Form kSchemaMap{[](const Json& v) { return v.is_object() && all_items(v, is_schema); },
                          "must be an object of schemas"};
constexpr Form kItems{[](const Json& v) { return is_schema(v) || kSchemaList.fits(v); },
                      "must be a schema or an array of schemas"};
constexpr Form kTypes{
    [](const Json& v) { return !v.is_object() && !v.empty() && all_items(v, is_type); },
    "must name null, boolean, integer, number, string, array or object"};
constexpr Form kCount{[](const Json& v) { return type_of(v) == kInteger && v.get<double>() >= 0; },
                      "must be a whole number, 0 or more"};
constexpr Form kBound{[](const Json& v) { return v.is_number(); }, "must be a number"};
constexpr Form kExclusiveBound{[](const Json& v) { return v.is_number() || v.is_boolean(); },
                               "must be a number"};
constexpr Form kDivisor{[](const Json& v) { return v.is_number() && v.get<double>() > 0; },
                        "must be a number above 0"};
constexpr Form kFlag{[](const Json& v) { return v.is_boolean(); }, "must be true or false"};
// {"not": {}} is how zod writes a value that cannot occur.
constexpr Form kOnlyEmpty{
    [](const Json& v) { return v.is_boolean() ? v.get<bool>() : v.is_object() && v.empty(); },
    "is not supported"};

struct Keyword {
  std::string_view name;
  const Form& form;
  Types concerns = 0;  // 0 for one that only brings in other schemas.
};

// Every keyword that constrains a value, from draft 4 to 2020-12. All others are annotations.
constexpr Keyword kKeywords[] = {
    {"$ref", kText},
    {"allOf", kSchemaList},
    {"anyOf", kSchemaList},
    {"oneOf", kSchemaList},
    {"not", kOnlyEmpty},
    {"type", kTypes, kAnyType},
    {"enum", kList, kAnyType},
    {"const", kAnything, kAnyType},
    {"minimum", kBound, kNumber},
    {"maximum", kBound, kNumber},
    {"exclusiveMinimum", kExclusiveBound, kNumber},
    {"exclusiveMaximum", kExclusiveBound, kNumber},
    {"multipleOf", kDivisor, kNumber},
    {"minLength", kCount, kString},
    {"maxLength", kCount, kString},
    {"pattern", kText, kString},
    {"format", kText, kString},
    {"items", kItems, kArray},
    {"prefixItems", kSchemaList, kArray},
    {"additionalItems", kSchema, kArray},
    {"minItems", kCount, kArray},
    {"maxItems", kCount, kArray},
    {"uniqueItems", kFlag, kArray},
    {"properties", kSchemaMap, kObject},
    {"patternProperties", kSchemaMap, kObject},
    {"additionalProperties", kSchema, kObject},
    {"propertyNames", kSchema, kObject},
    {"required", kNames, kObject},
    {"minProperties", kCount, kObject},
    {"maxProperties", kCount, kObject},
    {"$dynamicRef", kUnsupported},
    {"$recursiveRef", kUnsupported},
    {"if", kUnsupported},
    {"contains", kUnsupported},
    {"dependencies", kUnsupported},
    {"dependentRequired", kUnsupported},
    {"dependentSchemas", kUnsupported},
    {"unevaluatedItems", kUnsupported},
    {"unevaluatedProperties", kUnsupported},
};

const Keyword* keyword_named(std::string_view name) {
  const Keyword* const keyword = std::ranges::find(kKeywords, name, &Keyword::name);
  return keyword == std::end(kKeywords) ? nullptr : keyword;
}

const Json::object_t& members(const Json& object) {
  return object.get_ref<const Json::object_t&>();
}

bool is_annotation(const Keyword& keyword, const Json& value) {
  return keyword.name == "format" &&
         std::ranges::count(kNumberFormats, value.get_ref<const std::string&>()) > 0;
}

int count_of(const Json& count) {
  return static_cast<int>(std::min<double>(count.get<double>(), kUnlimited));
}

}  // namespace

void check_keywords(const Json& schema) {
  for (const auto& [name, value] : members(schema))
    if (const Keyword* keyword = keyword_named(name);
        keyword != nullptr && !keyword->form.fits(value))
      refuse(name, keyword->form.complaint);
}

bool has_own_constraints(const Json& schema) {
  return std::ranges::any_of(members(schema), [](const auto& member) {
    const Keyword* const keyword = keyword_named(member.first);
    return keyword != nullptr && keyword->concerns != 0;
  });
}

std::string_view constraint_on(const Schemas& schemas, Types types) {
  for (const Keyword& keyword : kKeywords)
    if (keyword.concerns == types)
      for (const Json* value : each(schemas, keyword.name))
        if (!is_annotation(keyword, *value)) return keyword.name;
  return {};
}

const Json* find(const Json& object, std::string_view key) {
  if (!object.is_object()) return nullptr;
  for (const auto& [name, value] : members(object))
    if (name == key) return &value;
  return nullptr;
}

std::vector<const Json*> each(const Schemas& schemas, std::string_view keyword) {
  std::vector<const Json*> values;
  for (const Json* schema : schemas)
    if (const Json* value = find(*schema, keyword)) values.push_back(value);
  return values;
}

int least(const Schemas& schemas, std::string_view keyword) {
  int tightest = 0;
  for (const Json* count : each(schemas, keyword)) tightest = std::max(tightest, count_of(*count));
  return tightest;
}

int most(const Schemas& schemas, std::string_view keyword) {
  int tightest = kUnlimited;
  for (const Json* count : each(schemas, keyword)) tightest = std::min(tightest, count_of(*count));
  return tightest;
}

Types type_of(const Json& value) {
  if (value.is_number()) return std::fmod(value.get<double>(), 1) == 0 ? kInteger : kFraction;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  if (value.is_string()) return kString;
  return value.is_boolean() ? kBoolean : kNull;
}

Types allowed_types(const Schemas& schemas) {
  Types types = kAnyType;
  for (const Json* names : each(schemas, "type")) {
    Types named = 0;
    for (const Json& name : *names) named |= named_type(name);  // A string iterates as itself.
    types &= named;
  }
  return types;
}

Types intended_types(const Schemas& schemas) {
  if (!each(schemas, "type").empty()) return allowed_types(schemas);
  Types mentioned = 0;
  for (const Types types : {kNumber, kString, kArray, kObject})
    if (!constraint_on(schemas, types).empty()) mentioned |= types;
  return mentioned != 0 ? mentioned : kAnyType;
}

Decimal decimal_of(const Json& number) {
  // A large double's shortest spelling is not its value.
  const bool whole_float = number.is_number_float() && type_of(number) == kInteger;
  return Decimal(whole_float ? fmt::format("{:.0f}", number.get<double>()) : number.dump());
}

void check_constant_depth(int depth) {
  if (depth > kMaxConstantDepth) refuse("const", "or 'enum' is nested too deeply");
}

std::string canonical(const Json& value, int depth) {
  if (value.is_number()) return decimal_of(value).str();
  if (!value.is_structured()) return value.dump();
  check_constant_depth(depth);
  std::vector<std::string> parts;
  for (auto item = value.begin(); item != value.end(); ++item)
    parts.push_back((value.is_object() ? Json(item.key()).dump() + ":" : "") +
                    canonical(*item, depth + 1));
  if (value.is_array()) return fmt::format("[{}]", fmt::join(parts, ","));
  std::ranges::sort(parts);
  return fmt::format("{{{}}}", fmt::join(parts, ","));
}

NumberLimits number_limits(const Schemas& schemas) {
  NumberLimits limits{.integer = (allowed_types(schemas) & kFraction) == 0};
  for (const Json* schema : schemas) {
    for (const bool upper : {false, true}) {
      const Json* const bound = find(*schema, upper ? "maximum" : "minimum");
      const Json* const exclusive = find(*schema, upper ? "exclusiveMaximum" : "exclusiveMinimum");
      // In draft 4 it is a flag on the other.
      const bool flagged =
          exclusive != nullptr && exclusive->is_boolean() && exclusive->get<bool>();
      if (bound != nullptr) limits.bounds.push_back({decimal_of(*bound), upper, flagged});
      if (exclusive != nullptr && exclusive->is_number())
        limits.bounds.push_back({decimal_of(*exclusive), upper, true});
    }
    if (const Json* divisor = find(*schema, "multipleOf"))
      limits.divisors.push_back(decimal_of(*divisor));
  }
  return limits;
}

}  // namespace tessera::grammar
