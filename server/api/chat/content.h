// Reads what a message, a call or a result holds, in any dialect.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "server/api/json.h"

namespace tessera {

class ChatImages;

// What becomes of a part that the model cannot read, such as a PDF. Images are read unless skipped.
// In a tool's result, an image that is unreadable is noted too.
enum class NonText : uint8_t { kRefused, kNoted, kInResult, kSkipped };

// For the message or item at `index`. Only what the user has just sent is refused: they can still
// take that back, unlike the history or what a tool gave.
NonText non_text_policy(const Field& history, size_t index);

std::string text_or_empty(const Field& field);
std::string read_part(const Field& part, NonText policy, ChatImages& images);
// Nothing, a string, one part, or parts joined by newlines.
std::string read_content(const Field& content, NonText policy, ChatImages& images);
// The same, or any other JSON as its text.
std::string read_result(const Field& content, ChatImages& images);

// Always an object, as templates expect. What a model wrote in place of one is kept inside it.
Json read_arguments(const Field& arguments);

}  // namespace tessera
