// Which web pages a browser lets read the server's replies.
#pragma once

#include <string>
#include <vector>

#include "server/http.h"

namespace tessera {

class Cors {
 public:
  // Each is like "https://chat.example.com:8443", or "localhost" for this machine at any port, or
  // "*" for all. With none, CORS is off. Throws std::invalid_argument for anything else.
  explicit Cors(std::vector<std::string> origins);

  // Whether a page of a listed origin asks what it may send. Browsers do that without a key.
  bool is_preflight(const HttpRequest& request) const;
  void add_headers(const HttpRequest& request, HttpResponse& response) const;

 private:
  bool allows(const std::string& origin) const;

  std::vector<std::string> origins_;
};

}  // namespace tessera
