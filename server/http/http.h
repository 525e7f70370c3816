// The HTTP transport: connections, bodies and streams. It knows no routes and no JSON.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/api_error.h"

namespace tessera {

class TlsContext;

// Valid until its response has been written.
class HttpRequest {
 public:
  virtual ~HttpRequest() = default;

  virtual const std::string& method() const = 0;
  virtual const std::string& path() const = 0;
  virtual std::string header(const std::string& name) const = 0;  // Empty if there is none.
  virtual std::string query(const std::string& /*name*/) const { return {}; }  // Likewise.
  // Receives the body, once. Throws ApiError if it is too large, too slow or broken.
  virtual std::string read_body() = 0;
  // A test for a closed connection, which a response's stream may keep.
  virtual std::function<bool()> departure_test() const = 0;
};

// What header() makes of a value that was sent so: httplib decodes its %XX.
std::string header_as_received(const std::string& sent);

// Sends bytes at once. False if the client has left.
using HttpWrite = std::function<bool(std::string_view)>;

struct HttpResponse {
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  std::vector<std::pair<std::string, std::string>> headers;
  std::function<void(const HttpWrite&)> stream;  // If set, it writes the body.
};

// Called from many threads at once.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Called once, before any request. The address is numeric.
  virtual void on_listening(const std::string& address) = 0;
  virtual HttpResponse handle(HttpRequest& request) = 0;
  // For what is refused before it is a request.
  virtual HttpResponse refuse(const ApiError& error) = 0;
  virtual size_t max_body_bytes() const = 0;  // At most kMaxImageBodyBytes.
};

// Each connection has a thread of its own, so no request waits behind another.
class HttpServer {
 public:
  // Listens from now on; port 0 takes any free one. Throws std::runtime_error if it cannot.
  // `timeout` replaces the usual ones for a client that stalls while it sends or receives.
  // With `tls`, which must outlive the server, it speaks only HTTPS.
  HttpServer(const std::string& host, int port, HttpHandler& handler,
             std::optional<std::chrono::seconds> timeout = {}, const TlsContext* tls = nullptr);
  ~HttpServer();  // Closes at once, if it is still open.

  int port() const;

  // Stops listening and reading. Responses that are on their way have until `deadline`.
  void close(std::chrono::steady_clock::time_point deadline);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace tessera
