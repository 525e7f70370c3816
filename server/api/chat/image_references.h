// Until the template is rendered, a message's content is one string, in which a reference stands
// for each image. A reference is not UTF-8, so no client's text can hold one.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "server/api/json.h"

namespace tessera {

inline constexpr char kImageDelimiter = '\xFF';  // A reference is an index between two of these.

std::string image_reference(size_t index);
std::vector<size_t> referenced_images(const Json& messages);  // In their order.
// Puts each note in place of the reference with its index, in one message's content.
void replace_references(Json& content, const std::map<size_t, std::string>& notes);

// Content that has references becomes a list of parts, as templates take it.
Json with_image_parts(Json messages);

// For a template that shows only the user's images: those of the system and of tools follow in a
// message of the user's.
Json give_images_to_user(Json messages);

}  // namespace tessera
