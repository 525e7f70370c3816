// Qwen's XML writes the string "1" and the number 1 alike. The tool's schema tells them apart.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace tessera::reply {

class ArgumentType {
 public:
  // `parameters` is the tool's schema, and must outlive this.
  ArgumentType(const nlohmann::ordered_json& parameters, const std::string& key);

  bool listed() const { return listed_; }  // Among the schema's properties.

  // Whether every value that starts so is a string.
  bool is_string(std::string_view start) const;
  // The JSON that `text` spells, or `text` as a JSON string if the schema wants one in its place.
  std::string to_json(std::string_view text) const;

 private:
  const nlohmann::ordered_json* root_;
  const nlohmann::ordered_json* schema_;
  bool listed_;
};

}  // namespace tessera::reply
