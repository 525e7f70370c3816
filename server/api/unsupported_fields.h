// Fields that would change a reply in a way that tessera cannot. They get a 400, never silence.
#pragma once

#include <initializer_list>
#include <string_view>

#include "server/api/json.h"

namespace tessera {

[[noreturn]] void refuse_unsupported(const Field& field, std::string_view detail = {});
// Refuses those of `fields` that are given and not empty.
void refuse_any_of(const Field& body, std::initializer_list<std::string_view> fields);

// Refuses llama-server's and vLLM's own fields, but for those `honoured`. Front ends send many of
// them unasked, so the value that turns one off is accepted.
void refuse_foreign_fields(const Field& body, std::initializer_list<std::string_view> honoured);

}  // namespace tessera
