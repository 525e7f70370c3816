#include "server/page/page.h"

namespace tessera {
namespace {

constexpr const char* kHtml =
#include "page/index.html.inc"
    ;
constexpr const char* kStyle =
#include "page/page.css.inc"
    ;
constexpr const char* kScript =
#include "page/page.js.inc"
    ;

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

HttpResponse page_file(PageFile file) {
  if (file == PageFile::kHtml) return response("text/html", kHtml);
  if (file == PageFile::kStyle) return response("text/css", kStyle);
  return response("text/javascript", kScript);
}

}  // namespace tessera
