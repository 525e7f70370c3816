#include "server/http/cors.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "server/http/hosts.h"

namespace tessera {
namespace {

// What follows "SCHEME://". Empty if there is no scheme.
std::string_view authority_of(std::string_view origin) {
  const size_t scheme = origin.find("://");
  return scheme == 0 || scheme == std::string_view::npos ? "" : origin.substr(scheme + 3);
}

bool is_origin(std::string_view text) {
  const std::string_view authority = authority_of(text);
  return !authority.empty() && authority.find_first_of("/*?# ") == std::string_view::npos;
}

// An origin as a browser would send it.
std::string canonical(std::string_view text) {
  std::string origin = lower_case(text);
  if (origin.ends_with('/')) origin.pop_back();
  if ((origin.starts_with("http:") && origin.ends_with(":80")) ||
      (origin.starts_with("https:") && origin.ends_with(":443")))
    origin.resize(origin.rfind(':'));
  return origin;
}

std::string pattern_of(const std::string& listed) {
  std::string origin = canonical(listed);  // People copy origins from the address bar.
  if (origin == "*" || origin == "localhost" || authority_of(origin) == "*" || is_origin(origin))
    return origin;
  throw std::invalid_argument(fmt::format(
      "{:?} is not an origin: write one like http://localhost:3000, or localhost, or *", listed));
}

bool is_local(std::string_view origin) {
  const std::string host = host_name(authority_of(origin));
  return host == "localhost" || host == "127.0.0.1" || host == "[::1]";
}

bool matches(std::string_view pattern, std::string_view origin) {
  if (pattern.ends_with('*')) return origin.starts_with(pattern.substr(0, pattern.size() - 1));
  return pattern == "localhost" ? is_local(origin) : pattern == origin;
}

// Host is what the browser asked for, through any tunnel or port mapping. If a proxy has rewritten
// it, Sec-Fetch-Site still tells, and no page can forge that.
bool is_same_origin(const HttpRequest& request, const std::string& origin) {
  const std::string host = request.header("Host");
  return origin == canonical("http://" + host) || origin == canonical("https://" + host) ||
         request.header("Sec-Fetch-Site") == "same-origin";
}

}  // namespace

Cors::Cors(std::vector<std::string> origins) : origins_(std::move(origins)) {
  std::erase(origins_, "");
  std::ranges::transform(origins_, origins_.begin(), pattern_of);
}

bool Cors::allows(const std::string& origin) const {
  return !origin.empty() && std::ranges::any_of(origins_, [&origin](const std::string& listed) {
    return matches(listed, origin);
  });
}

bool Cors::admits(const HttpRequest& request) const {
  const std::string origin = request.header("Origin");
  return origin.empty() || is_same_origin(request, origin) || allows(origin);
}

bool Cors::is_preflight(const HttpRequest& request) const {
  return request.method() == "OPTIONS" && allows(request.header("Origin"));
}

void Cors::add_headers(const HttpRequest& request, HttpResponse& response) const {
  if (origins_.empty()) return;
  auto& headers = response.headers;
  headers.emplace_back("Vary", "Origin");
  const std::string origin = request.header("Origin");
  if (!allows(origin)) return;
  headers.emplace_back("Access-Control-Allow-Origin", origin);
  headers.emplace_back("Access-Control-Expose-Headers", "Retry-After, X-Request-Id");
  if (!is_preflight(request)) return;
  headers.emplace_back("Access-Control-Allow-Methods", "GET, POST");
  headers.emplace_back("Access-Control-Max-Age", "600");
  // The official clients send a dozen headers of their own.
  if (const std::string asked = request.header("Access-Control-Request-Headers"); !asked.empty())
    headers.emplace_back("Access-Control-Allow-Headers", asked);
}

ApiError origin_refused(const std::string& origin) {
  // A local file's origin is "null", which any site can also send from a sandboxed frame.
  const std::string remedy = is_origin(origin) ? "list it in the server's --cors-origins"
                                               : "give the server a key and --cors-origins '*'";
  return {403,
          fmt::format("Requests from the origin {:.200?} are refused. To allow them, {}.", origin,
                      remedy),
          "", "origin_not_allowed"};
}

}  // namespace tessera
