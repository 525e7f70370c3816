// Values as text, byte for byte as Python writes them. Marks stay on the bytes that had them.
#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace tessera::jinja {

MarkedText to_text(const Value& value);  // str()
MarkedText to_repr(const Value& value);  // repr()

// The options of json.dumps().
struct JsonStyle {
  std::optional<MarkedText> indent;
  MarkedText item_separator{", "};
  MarkedText key_separator{": "};
  bool ensure_ascii = false;
  bool sort_keys = false;
};

MarkedText to_json(const Value& value, const JsonStyle& style);

}  // namespace tessera::jinja
