// The inside of a string between Gemma's quotes. Nothing in it is escaped, so one that the model
// has closed with a plain quote would run on into the next argument or call.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "text/reply/cursor.h"

namespace tessera::reply {

class GemmaString {
 public:
  // `parameters` is the tool's schema. Without one, no slip is looked for.
  explicit GemmaString(const nlohmann::ordered_json* parameters) : parameters_(parameters) {}

  bool accept_end(Cursor& in) const;
  std::string read_text(Cursor& in);  // The next piece.

 private:
  bool argument_follows(Cursor in) const;

  const nlohmann::ordered_json* parameters_;
  size_t quotes_ = 0;        // Plain ones.
  bool has_markup_ = false;  // A call's. Then further tags are no slips.
};

}  // namespace tessera::reply
