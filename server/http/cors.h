// Which web pages may call the server, and the headers that let them read its replies.
#pragma once

#include <string>
#include <vector>

#include "server/http/http.h"

namespace tessera {

class Cors {
 public:
  // Each is like "https://chat.example.com:8443", or "moz-extension://*" for all of a scheme, or
  // "localhost" for this machine at any port, or "*" for all. Throws std::invalid_argument for
  // anything else.
  explicit Cors(std::vector<std::string> origins);

  // Whether the request is from no page, from the server's own or from a listed one. Withholding
  // the headers is not enough: a browser sends a text/plain POST without asking first.
  bool admits(const HttpRequest& request) const;
  // Whether a page of a listed origin asks what it may send. Browsers do that without a key.
  bool is_preflight(const HttpRequest& request) const;
  void add_headers(const HttpRequest& request, HttpResponse& response) const;

 private:
  bool allows(const std::string& origin) const;

  std::vector<std::string> origins_;
};

ApiError origin_refused(const std::string& origin);  // It says how to admit that origin.

}  // namespace tessera
