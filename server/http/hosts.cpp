#include "server/http/hosts.h"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <stdexcept>

namespace tessera {
namespace {

// People copy names from the address bar.
std::string pattern_of(std::string_view listed) {
  std::string_view authority = listed;
  if (const size_t scheme = authority.find("://"); scheme != std::string_view::npos)
    authority.remove_prefix(scheme + 3);
  if (authority.ends_with('/')) authority.remove_suffix(1);
  std::string name = host_name(authority);
  const size_t start = name == "*" || name.starts_with("*.") ? 1 : 0;
  if (name.empty() || name.starts_with('.') ||
      name.find_first_of("/*?#@; ", start) != std::string::npos)
    throw std::invalid_argument(fmt::format(
        "{:?} is not a host name: write one like llm.example.com, or *.example.com, or *", listed));
  return name;
}

// Public DNS has no name without a dot, nor any under these two: host.docker.internal is one.
bool is_private_name(const std::string& name) {
  return name.find('.') == std::string::npos || name.ends_with(".localhost") ||
         name.ends_with(".internal");
}

bool is_address(const std::string& name) {
  if (name.find('\0') != std::string::npos) return false;  // inet_pton would stop there.
  in_addr address{};
  return name.starts_with('[') || inet_pton(AF_INET, name.c_str(), &address) == 1;
}

}  // namespace

AllowedHosts::AllowedHosts(const std::vector<std::string>& names, std::string_view own)
    : own_(host_name(own)) {
  for (const std::string& name : names)
    if (!name.empty()) names_.push_back(pattern_of(name));
}

bool AllowedHosts::allows(std::string_view host) const {
  const std::string name = host_name(host);
  return is_address(name) || is_private_name(name) || name == own_ ||
         std::ranges::any_of(names_, [&name](std::string_view listed) {
           return listed.starts_with('*') ? name.ends_with(listed.substr(1)) : name == listed;
         });
}

ApiError host_refused(const std::string& host) {
  return {403,
          fmt::format("A server without a key does not answer to the name {:.200?}. List it in the "
                      "server's --allowed-hosts, or set --api-key.",
                      host_name(host)),
          "", "host_not_allowed"};
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

std::string host_name(std::string_view authority) {
  if (!authority.ends_with(']')) authority = authority.substr(0, authority.rfind(':'));
  if (authority.ends_with('.')) authority.remove_suffix(1);
  return lower_case(authority);
}

bool is_loopback(std::string_view address) {
  return address == "::1" || address.starts_with("127.") || address.starts_with("::ffff:127.");
}

}  // namespace tessera
