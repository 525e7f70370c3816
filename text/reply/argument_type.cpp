#include "text/reply/argument_type.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "text/reply/json_reader.h"

namespace tessera::reply {
namespace {

using Json = nlohmann::ordered_json;

const Json& member(const Json& object, const std::string& key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

// The JSON library holds an integer beyond 64 bits as a float.
bool is_integer(const Json& value) {
  return value.is_number_integer() ||
         (value.is_number_float() && std::abs(value.get<double>()) >= 0x1p63);
}

// One question about a schema.
class SchemaSearch {
 public:
  explicit SchemaSearch(const Json& root) : root_(root) {}

  const Json* property(const Json& object, const std::string& key) {
    if (!object.is_object() || ++steps_ > kMaxSteps) return nullptr;
    if (const Json& own = member(member(object, "properties"), key); !own.is_null()) return &own;
    const Json* found = property(target(object), key);
    for (const char* const keyword : {"allOf", "anyOf", "oneOf"})
      for (const Json& part : member(object, keyword))
        if (const Json* const own = property(part, key)) found = own;
    return found;
  }

  // By types, and by listed values unless `any_of_its_type`.
  bool fits(const Json& schema, const Json& value, bool any_of_its_type) {
    if (!schema.is_object() || ++steps_ > kMaxSteps) return true;
    const auto any = [&schema](const char* keyword, const auto& holds) {
      const Json& list = member(schema, keyword);
      return list.is_null() || std::any_of(list.begin(), list.end(), holds);
    };
    const auto names_it = [&value](const Json& type) {
      return type == value.type_name() || (type == "integer" && is_integer(value));
    };
    const auto is_it = [&](const Json& listed) { return any_of_its_type || listed == value; };
    const auto takes_it = [&](const Json& part) { return fits(part, value, any_of_its_type); };
    const Json& all = member(schema, "allOf");
    return any("type", names_it) && any("enum", is_it) && any("anyOf", takes_it) &&
           any("oneOf", takes_it) && std::all_of(all.begin(), all.end(), takes_it) &&
           (!schema.contains("const") || is_it(schema["const"])) && takes_it(target(schema));
  }

 private:
  // Of a local $ref; otherwise null.
  const Json& target(const Json& schema) const {
    static const Json none;
    try {
      const Json& reference = member(schema, "$ref");
      if (!reference.is_string()) return none;
      return root_.at(Json::json_pointer(reference.get<std::string>().substr(1)));
    } catch (const std::exception&) {
      return none;
    }
  }

  static constexpr int kMaxSteps = 256;  // References may form a cycle.

  const Json& root_;
  int steps_ = 0;
};

}  // namespace

ArgumentType::ArgumentType(const Json& parameters, const std::string& key)
    : root_(&parameters),
      schema_(SchemaSearch(parameters).property(parameters, key)),
      listed_(schema_ != nullptr) {
  if (!listed_) schema_ = &member(parameters, "additionalProperties");
}

bool ArgumentType::is_string(std::string_view start) const {
  const auto takes = [this](const Json& example) {
    return SchemaSearch(*root_).fits(*schema_, example, /*any_of_its_type=*/true);
  };
  start = trim_space(start);
  if (start.empty()) return false;
  if (start.front() == '{') return takes("") && !takes(Json::object());
  if (start.front() == '[') return takes("") && !takes(Json::array());
  const bool several_words = start.find_first_of(kSpace) != std::string_view::npos;
  return several_words || (takes("") && !takes(0) && !takes(true) && !takes(nullptr));
}

std::string ArgumentType::to_json(std::string_view text) const {
  const auto takes = [this](const Json& value) {
    return SchemaSearch(*root_).fits(*schema_, value, /*any_of_its_type=*/false);
  };
  const std::optional<std::string> json = is_string(text) ? std::nullopt : repair_json(text);
  if (json && !json->starts_with('"')) {
    if (!takes(text)) return *json;
    // Where a string would do, a list or an object that needs repair is taken for one.
    const Json value = Json::parse(*json, nullptr, /*allow_exceptions=*/false);
    if (takes(value) && (value.is_primitive() || Json::accept(text))) return *json;
  }
  return '"' + escaped(text) + '"';
}

}  // namespace tessera::reply
