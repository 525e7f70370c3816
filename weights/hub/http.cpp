#include "weights/hub/http.h"

#include <curl/curl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <optional>

namespace tessera {
namespace {

constexpr long kPartialContent = 206;
constexpr long kTooManyRequests = 429;

struct Transfer {
  CURL* curl;
  const HttpRequest& request;
  const BodySink& sink;
  std::optional<uint64_t> offset;
  std::exception_ptr failure;  // Exceptions must not pass through libcurl.
};

long status_of(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

size_t receive(char* data, size_t /*one*/, size_t size, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  if (!transfer.offset)
    transfer.offset = status_of(transfer.curl) == kPartialContent ? transfer.request.offset : 0;
  try {
    transfer.sink(*transfer.offset, {data, size});
  } catch (...) {
    transfer.failure = std::current_exception();
    return CURL_WRITEFUNC_ERROR;
  }
  *transfer.offset += size;
  const std::optional<uint64_t>& end = transfer.request.end;
  return end && *transfer.offset > *end ? CURL_WRITEFUNC_ERROR : size;
}

std::string_view header_of(CURL* curl, const char* name) {
  curl_header* header = nullptr;
  const bool found = curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK;
  return found ? header->value : "";
}

// From Retry-After, or else from the hub's `RateLimit: "api";r=0;t=SECONDS`.
std::chrono::seconds retry_after_of(CURL* curl) {
  curl_off_t seconds = 0;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &seconds);
  const std::string_view limit = header_of(curl, "RateLimit");
  const size_t reset = limit.find(";t=");
  if (seconds == 0 && status_of(curl) == kTooManyRequests && reset != std::string_view::npos)
    std::from_chars(limit.data() + reset + 3, limit.data() + limit.size(), seconds);
  return std::chrono::seconds(std::max<curl_off_t>(seconds, 0));
}

// From `Link: <URL>; rel="next"`.
std::string next_page_of(CURL* curl) {
  const std::string_view links = header_of(curl, "Link");
  const size_t end = links.find(">; rel=\"next\"");
  if (end == std::string_view::npos) return "";
  const size_t begin = links.rfind('<', end) + 1;
  return std::string(links.substr(begin, end - begin));
}

// libcurl's own default is a file in the prefix where it was first installed, which may be gone.
const char* authorities() {
  if (const char* chosen = std::getenv("SSL_CERT_FILE")) return chosen;
  for (const char* system : {"/etc/ssl/certs/ca-certificates.crt",
                             "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"})
    if (access(system, R_OK) == 0) return system;
  return nullptr;
}

void configure(CURL* curl, const HttpRequest& request) {
  const char* protocols = request.url.starts_with("https:") ? "https" : "http,https";
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, protocols);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "tessera");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 19);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 10L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, request.stall_seconds);
  if (const char* bundle = authorities()) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
  if (request.offset > 0 || request.end) {
    const std::string last = request.end ? std::to_string(*request.end - 1) : "";
    curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-{}", request.offset, last).c_str());
  }
  if (!request.token.empty()) {  // libcurl drops it when the host, port or scheme changes.
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request.token.c_str());
  }
}

}  // namespace

HttpReply http_get(const HttpRequest& request, const BodySink& sink) {
  std::array<char, CURL_ERROR_SIZE> detail{};
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl(curl_easy_init(),
                                                                 curl_easy_cleanup);
  if (!curl) throw std::bad_alloc();
  Transfer transfer{curl.get(), request, sink};
  configure(curl.get(), request);
  curl_easy_setopt(curl.get(), CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl.get(), CURLOPT_WRITEFUNCTION, receive);
  curl_easy_setopt(curl.get(), CURLOPT_WRITEDATA, &transfer);

  const CURLcode code = curl_easy_perform(curl.get());
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  HttpReply reply{.status = status_of(curl.get()),
                  .next_page = next_page_of(curl.get()),
                  .retry_after = retry_after_of(curl.get())};
  if (reply.status >= 400) {
    reply.error = fmt::format("HTTP {}", reply.status);
  } else if (code != CURLE_OK) {
    reply.error = detail[0] != '\0' ? detail.data() : curl_easy_strerror(code);
  }
  return reply;
}

std::string escape_segment(std::string_view segment) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, std::string(segment).c_str(), 0), curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

std::string escape_path(std::string_view path) {
  const size_t slash = path.find('/');
  if (slash == std::string_view::npos) return escape_segment(path);
  return escape_segment(path.substr(0, slash)) + "/" + escape_path(path.substr(slash + 1));
}

}  // namespace tessera
