#include "server/http.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 4096
// How soon an idle connection notices a shutdown. A request wakes it at once.
#define CPPHTTPLIB_KEEPALIVE_TIMEOUT_CHECK_INTERVAL_USECOND 100000

#include <fmt/format.h>
#include <httplib.h>
#include <sys/resource.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "server/limits.h"

namespace tessera {
namespace {

using Routing = httplib::Server::HandlerResponse;

// httplib's own pool can leave a connection waiting behind one that streams for minutes.
class ThreadPerConnection final : public httplib::TaskQueue {
 public:
  bool enqueue(std::function<void()> serve) override {
    const std::scoped_lock lock(mutex_);
    if (open_ >= kMaxConnections) return false;
    try {
      std::thread([this, serve = std::move(serve)] {
        serve();
        const std::scoped_lock closing(mutex_);
        if (--open_ == 0) all_closed_.notify_all();
      }).detach();
    } catch (const std::system_error&) {
      return false;
    }
    ++open_;
    return true;
  }

  void shutdown() override {
    std::unique_lock lock(mutex_);
    all_closed_.wait(lock, [this] { return open_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable all_closed_;
  int open_ = 0;
};

ApiError body_too_large() {
  return {413, fmt::format("The request's body is over the limit of {} MiB.", kMaxBodyBytes >> 20)};
}

bool announces_too_much(const httplib::Request& request) {
  return request.get_header_value_u64("Content-Length") > kMaxBodyBytes;
}

class Incoming final : public HttpRequest {
 public:
  Incoming(const httplib::Request& request, const httplib::Response& response,
           const httplib::ContentReader* reader)
      : request_(request), response_(response), reader_(reader) {}

  const std::string& method() const override { return request_.method; }
  const std::string& path() const override { return request_.path; }
  std::string header(const std::string& name) const override {
    return request_.get_header_value(name);
  }
  std::function<bool()> departure_test() const override { return request_.is_connection_closed; }

  // The Content-Type is not looked at: a bare `curl -d` calls its JSON a form.
  std::string read_body() override {
    if (announces_too_much(request_)) throw body_too_large();
    if (request_.is_multipart_form_data())
      throw ApiError(415, "The request's body must be JSON, not a multipart form.");
    std::string body;
    const auto append = [&body](const char* data, size_t size) {
      body.append(data, size);
      return body.size() <= kMaxBodyBytes;
    };
    if (reader_ == nullptr || (*reader_)(append)) return body;
    if (response_.status == 413 || body.size() > kMaxBodyBytes) throw body_too_large();
    if (response_.status == 415)
      throw ApiError(415, "The request's Content-Encoding is not supported.");
    throw ApiError(400, "The request's body is incomplete or wrongly framed.");
  }

 private:
  const httplib::Request& request_;
  const httplib::Response& response_;  // Where httplib says why a body could not be read.
  const httplib::ContentReader* reader_;
};

void send(HttpResponse response, httplib::Response& out) {
  out.status = response.status;
  for (const auto& [name, value] : response.headers) out.set_header(name, value);
  if (!response.stream) {
    out.set_content(std::move(response.body), response.content_type);
    return;
  }
  out.set_chunked_content_provider(
      response.content_type,
      [stream = std::move(response.stream)](size_t /*offset*/, httplib::DataSink& sink) {
        // To httplib, an empty write ends the stream.
        stream([&sink](std::string_view bytes) {
          return bytes.empty() || sink.write(bytes.data(), bytes.size());
        });
        sink.done();
        return true;
      });
}

// The usual soft limit, 1,024, is below kMaxConnections.
void allow_many_sockets() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const std::string& host, int port, HttpHandler& handler) : handler_(handler) {
    allow_many_sockets();
    configure();
    route();
    bind(host, port);
    thread_ = std::thread([this] { server_.listen_after_bind(); });
    server_.wait_until_ready();
  }

  ~Listener() {
    stopping_ = true;
    server_.stop();
    thread_.join();
  }

  int port() const { return port_; }

 private:
  void configure() {
    server_.new_task_queue = [] { return new ThreadPerConnection; };
    server_.set_tcp_nodelay(true);
    server_.set_payload_max_length(kMaxBodyBytes);
    server_.set_read_timeout(kReadTimeoutSeconds);
    server_.set_write_timeout(kWriteTimeoutSeconds);
    server_.set_keep_alive_timeout(kKeepAliveSeconds);
    server_.set_keep_alive_max_count(1000);
    // httplib's default, SO_REUSEPORT, would let a second server share the port in silence.
    server_.set_socket_options([](socket_t socket) {
      const int on = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    });
  }

  void route() {
    // Only a registered route is given a reader, which lets the handler refuse a body unread.
    server_.Post(
        ".*", [this](const httplib::Request& request, httplib::Response& response,
                     const httplib::ContentReader& reader) { answer(request, response, &reader); });
    server_.set_pre_routing_handler(
        [this](const httplib::Request& request, httplib::Response& response) {
          if (request.method == "POST") return Routing::Unhandled;
          answer(request, response, nullptr);
          return Routing::Handled;
        });
    server_.set_expect_100_continue_handler(
        [](const httplib::Request& request, httplib::Response& response) {
          if (!announces_too_much(request)) return 100;
          response.status = 413;
          return 413;
        });
    server_.set_error_handler([this](const httplib::Request&, httplib::Response& response) {
      if (!response.body.empty()) return Routing::Unhandled;
      const int status = response.status;
      response.headers.clear();
      send(handler_.refuse(status == 413 ? body_too_large()
                                         : ApiError(status, httplib::status_message(status))),
           response);
      return Routing::Handled;
    });
  }

  void answer(const httplib::Request& request, httplib::Response& response,
              const httplib::ContentReader* reader) {
    Incoming incoming(request, response, reader);
    // An error closes the connection, which a busy client could otherwise keep open for ever.
    send(stopping_ ? handler_.refuse({503, "The server is shutting down."})
                   : handler_.handle(incoming),
         response);
  }

  void bind(const std::string& host, int port) {
    std::string reason = "the name does not resolve";
    server_.set_error_logger([&reason](const httplib::Error&, const httplib::Request*) {
      reason = std::generic_category().message(errno);
    });
    port_ = port == 0                          ? server_.bind_to_any_port(host)
            : server_.bind_to_port(host, port) ? port
                                               : -1;
    server_.set_error_logger(nullptr);
    if (port_ < 0)
      throw std::runtime_error(fmt::format("cannot listen on {} port {}: {}", host, port, reason));
  }

  HttpHandler& handler_;
  httplib::Server server_;
  std::atomic<bool> stopping_ = false;
  int port_ = 0;
  std::thread thread_;
};

HttpServer::HttpServer(const std::string& host, int port, HttpHandler& handler)
    : listener_(std::make_unique<Listener>(host, port, handler)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port(); }

}  // namespace tessera
