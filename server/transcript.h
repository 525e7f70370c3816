// Builds a template's messages from the flat items and blocks of the newer dialects.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "server/json.h"

namespace tessera {

using PartTypes = std::initializer_list<std::string_view>;  // Any other is refused.

std::string read_text_part(const Field& part, PartTypes types);
// A string, or parts joined by newlines.
std::string read_text_parts(const Field& content, PartTypes types);

// The APIs have a call's arguments as a string of JSON, and templates expect the object.
Json read_arguments(const Field& arguments);

// Neighbours of one role become one message, and only the first message is the system's: templates
// raise on much else, and clients of these dialects send it all the time.
class Transcript {
 public:
  explicit Transcript(Json& messages) : messages_(messages) {}

  void add_text(std::string_view role, const std::string& text);
  void add_reasoning(const std::string& text);
  void add_call(const std::string& id, const std::string& name, Json arguments);
  void add_result(const std::string& call_id, const std::string& text);

 private:
  Json& message(std::string_view role);

  Json& messages_;
};

}  // namespace tessera
