// The names under which a server without a key answers. A web site can point its own name at
// 127.0.0.1 (DNS rebinding), and then only the Host header tells its requests from the user's.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/api_error.h"

namespace tessera {

class AllowedHosts {
 public:
  AllowedHosts() = default;
  // Each is like "llm.example.com", "*.example.com" or "*". A scheme or a port around it is
  // dropped. Throws std::invalid_argument for anything else. `own` is what the server listens on.
  explicit AllowedHosts(const std::vector<std::string>& names, std::string_view own = {});

  bool lists_any() const { return !names_.empty(); }
  // `host` is a Host header. Addresses, and names that no web site can own, need no listing.
  bool allows(std::string_view host) const;

 private:
  std::vector<std::string> names_;
  std::string own_;
};

ApiError host_refused(const std::string& host);  // It says how to allow that host.

std::string lower_case(std::string_view text);
// Of "NAME" or "NAME:PORT": in lower case, and without a final dot. IPv6 keeps its brackets.
std::string host_name(std::string_view authority);
bool is_loopback(std::string_view address);  // `address` is numeric.

}  // namespace tessera
