// Reads tool calls in any family's syntax.
#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/syntax.h"

namespace tessera {

struct ToolCall {
  std::string name;
  std::string arguments;  // A JSON object.

  bool operator==(const ToolCall&) const = default;
};

struct CallReading {
  // Only kUnfinished can change as the text grows.
  enum class Status : uint8_t { kComplete, kUnfinished, kMalformed };

  Status status = Status::kComplete;
  std::vector<ToolCall> calls;  // One, unless the syntax encloses several.
  size_t size = 0;              // Of their text.
};

// Reads the call at the start of `text`. `tools` is an object of JSON schemas by the tools' names,
// and a call to any other is malformed.
CallReading read_calls(std::string_view text, const CallSyntax& syntax,
                       const nlohmann::ordered_json& tools);

}  // namespace tessera
