// The little HTTP that downloads need, over libcurl.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace tessera {

struct HttpRequest {
  std::string url;
  std::string token;            // Sent to the URL's own host, and to no other that it redirects to.
  uint64_t offset = 0;          // The body is wanted from this byte on,
  std::optional<uint64_t> end;  // and up to this one. A transfer that goes further is cut off.
  long stall_seconds = 30;
};

struct HttpReply {
  long status = 0;                      // 0 if there was no answer.
  std::string error;                    // Empty if the whole body has arrived.
  std::string next_page;                // From a Link header.
  std::chrono::seconds retry_after{0};  // How long the server asks us to wait, if it does.

  bool may_recover() const { return status < 400 || status == 429 || status >= 500; }
};

// Receives a successful reply's body piece by piece, with each piece's place in the resource: a
// server may ignore the offset that was asked for. It may throw.
using BodySink = std::function<void(uint64_t offset, std::string_view piece)>;

HttpReply http_get(const HttpRequest& request, const BodySink& sink);

// Percent-encoding. A path keeps its slashes.
std::string escape_segment(std::string_view segment);
std::string escape_path(std::string_view path);

}  // namespace tessera
