// Builds a template's messages from the flat items and blocks of the newer dialects.
#pragma once

#include <string>
#include <string_view>

#include "server/api/json.h"

namespace tessera {

bool is_from(const Json& message, std::string_view role);  // `message` may be any value.

// Appends `text`, on a line of its own. What parts text from an image is up to the template.
void add_line(std::string& lines, std::string_view text);

// Neighbours of one role become one message, and only the first message is the system's: templates
// raise on much else, and clients of these dialects send it all the time.
class Transcript {
 public:
  explicit Transcript(Json& messages) : messages_(messages) {}

  void add_text(std::string_view role, const std::string& text);
  void add_reasoning(const std::string& text);
  void add_call(const std::string& id, const std::string& name, Json arguments);
  void add_result(const std::string& call_id, const std::string& text);
  void add_message(Json whole);  // As templates expect it.

 private:
  Json& message(std::string_view role);

  Json& messages_;
};

}  // namespace tessera
