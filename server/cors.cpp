#include "server/cors.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace tessera {
namespace {

// As a browser would send it: people copy origins from the address bar.
std::string normalised(std::string origin) {
  std::ranges::transform(origin, origin.begin(), [](unsigned char c) { return std::tolower(c); });
  if (origin == "*" || origin == "localhost") return origin;
  if (origin.ends_with('/')) origin.pop_back();
  const size_t scheme = origin.find("://");
  if (scheme == 0 || scheme == std::string::npos || scheme + 3 == origin.size() ||
      origin.find_first_of("/*?# ", scheme + 3) != std::string::npos)
    throw std::invalid_argument(fmt::format(
        "{:?} is not an origin: write one like http://localhost:3000, or localhost, or *", origin));
  if ((origin.starts_with("http:") && origin.ends_with(":80")) ||
      (origin.starts_with("https:") && origin.ends_with(":443")))
    origin.resize(origin.rfind(':'));
  return origin;
}

bool is_local(std::string_view origin) {
  const size_t scheme = origin.find("://");
  if (scheme == std::string_view::npos) return false;
  std::string_view host = origin.substr(scheme + 3);
  if (!host.ends_with(']')) host = host.substr(0, host.rfind(':'));
  return host == "localhost" || host == "127.0.0.1" || host == "[::1]";
}

}  // namespace

Cors::Cors(std::vector<std::string> origins) : origins_(std::move(origins)) {
  std::erase(origins_, "");
  std::ranges::transform(origins_, origins_.begin(), normalised);
}

bool Cors::allows(const std::string& origin) const {
  return !origin.empty() && std::ranges::any_of(origins_, [&origin](const std::string& listed) {
    return listed == "*" || (listed == "localhost" ? is_local(origin) : listed == origin);
  });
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

}  // namespace tessera
