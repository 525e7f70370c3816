// JSON Schema's keywords: which are supported, and what those of several schemas say together.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/schema/numbers.h"

namespace tessera::grammar {

using Json = nlohmann::ordered_json;

// Schemas that must all hold.
using Schemas = std::vector<const Json*>;

// A set of JSON's types, as bits. A "number" is kInteger or kFraction.
using Types = unsigned;
inline constexpr Types kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16,
                       kArray = 32, kObject = 64, kNumber = kInteger | kFraction, kAnyType = 127;

// Refuses a constraint that is malformed or not supported. It does not look into subschemas.
void check_keywords(const Json& schema);

// Whether it has a constraint beside $ref, allOf, anyOf and oneOf.
bool has_own_constraints(const Json& schema);
// The name of a constraint that concerns only those types; empty if there is none.
std::string_view constraint_on(const Schemas& schemas, Types types);

// Null if it is absent.
const Json* find(const Json& object, std::string_view key);
std::vector<const Json*> each(const Schemas& schemas, std::string_view keyword);

// The tightest of a count such as minLength or maxItems; 0 or kUnlimited without any.
int least(const Schemas& schemas, std::string_view keyword);
int most(const Schemas& schemas, std::string_view keyword);

Types type_of(const Json& value);
Types allowed_types(const Schemas& schemas);
// Without a `type`, a schema that speaks of properties means an object, and so on.
Types intended_types(const Schemas& schemas);

// Refuses a listed array or object at this depth of another, if recursion must not go so far.
void check_constant_depth(int depth);
// One spelling for all values that JSON Schema holds equal, such as 1 and 1.0, or objects whose
// keys differ in order.
std::string canonical(const Json& value, int depth = 0);

Decimal decimal_of(const Json& number);
NumberLimits number_limits(const Schemas& schemas);

}  // namespace tessera::grammar
