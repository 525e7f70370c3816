// The page at /: the files of server/page, which the build puts into the program.
#pragma once

#include <string_view>

#include "server/http/http.h"

namespace tessera {

HttpResponse page_file(std::string_view path);  // `path` is a route's, such as "/page.css".

}  // namespace tessera
