// The page at /: the files of server/page, which the build puts into the program.
#pragma once

#include <cstdint>

#include "server/http/http.h"

namespace tessera {

enum class PageFile : uint8_t { kHtml, kStyle, kScript };

HttpResponse page_file(PageFile file);

}  // namespace tessera
