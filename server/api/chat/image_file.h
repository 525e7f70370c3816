// The image that a part of a message holds, in any dialect.
#pragma once

#include <string>
#include <string_view>

#include "server/api/json.h"

namespace tessera {

bool is_image_type(std::string_view type);  // Of a part.

// The file's bytes. Throws ApiError for a URL, a path or a file's id: a request makes the server
// fetch and open nothing.
std::string read_image_file(const Field& part);

}  // namespace tessera
