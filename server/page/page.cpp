#include "server/page/page.h"

#include <algorithm>

namespace tessera {
namespace {

struct File {
  std::string_view path;
  const char* text;
};

constexpr File kFiles[] = {
    {
        "/",
#include "page/index.html.inc"
    },
    {
        "/page.css",
#include "page/page.css.inc"
    },
    {
        "/page.js",
#include "page/page.js.inc"
    },
    {
        "/common.js",
#include "page/common.js.inc"
    },
    {
        "/images.js",
#include "page/images.js.inc"
    },
    {
        "/live.js",
#include "page/live.js.inc"
    },
    {
        "/markdown.js",
#include "page/markdown.js.inc"
    },
    {
        "/storage.js",
#include "page/storage.js.inc"
    },
    {
        "/libraries.js",
#include "page/libraries.js.inc"
    },
};

// Nothing inline, nothing from elsewhere, and no way for a script to make markup of a string.
constexpr const char* kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

HttpResponse response(const std::string& type, const char* text) {
  return {.content_type = type + "; charset=utf-8",
          .body = text,
          .headers = {{"Content-Security-Policy", kPolicy},
                      {"X-Content-Type-Options", "nosniff"},
                      // Under no-referrer, some browsers send the page's POSTs with "Origin: null".
                      {"Referrer-Policy", "same-origin"},
                      {"Cache-Control", "no-cache"}}};
}

}  // namespace

HttpResponse page_file(std::string_view path) {
  const char* const type = path == "/"              ? "text/html"
                           : path.ends_with(".css") ? "text/css"
                                                    : "text/javascript";
  return response(type, std::ranges::find(kFiles, path, &File::path)->text);
}

}  // namespace tessera
