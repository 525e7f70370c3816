#include "weights/http.h"

#include <curl/curl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <optional>

namespace tessera {
namespace {

constexpr long kPartialContent = 206;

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
  return size;
}

// From `Link: <URL>; rel="next"`.
std::string next_page_of(CURL* curl) {
  curl_header* header = nullptr;
  if (curl_easy_header(curl, "Link", 0, CURLH_HEADER, -1, &header) != CURLHE_OK) return "";
  const std::string_view links = header->value;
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
  if (request.offset > 0)
    curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-", request.offset).c_str());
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
  HttpReply reply{.status = status_of(curl.get()), .next_page = next_page_of(curl.get())};
  if (reply.status >= 400) {
    reply.error = fmt::format("HTTP {}", reply.status);
  } else if (code != CURLE_OK) {
    reply.error = detail[0] != '\0' ? detail.data() : curl_easy_strerror(code);
  }
  return reply;
}

std::string escape_path(std::string_view path) {
  const size_t slash = path.find('/');
  const std::string segment(path.substr(0, slash));
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, segment.c_str(), 0), curl_free);
  if (!escaped) throw std::bad_alloc();
  if (slash == std::string_view::npos) return escaped.get();
  return fmt::format("{}/{}", escaped.get(), escape_path(path.substr(slash + 1)));
}

}  // namespace tessera
