#include "server/http/http.h"

#define CPPHTTPLIB_LISTEN_BACKLOG 4096

#include <fmt/format.h>
#include <httplib.h>
#include <poll.h>
#include <sys/resource.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "server/http/connection.h"
#include "server/limits.h"

namespace tessera {
namespace {

using Routing = httplib::Server::HandlerResponse;

// One request on its way through httplib.
struct Exchange {
  Connection& connection;
  std::string path;
  std::optional<HttpResponse> refusal;  // The handler's. httplib drops it if a body was too large.
};

// The exchange that this thread serves. httplib has no way to hand it to a handler.
thread_local Exchange* this_exchange = nullptr;

void prepare(httplib::Request& request) {
  // httplib routes with std::regex, which recurses for each character and can overflow the stack.
  this_exchange->path = std::exchange(request.path, "/");
  request.ranges.clear();  // Every response is sent whole.
  if (request.get_header_value("Content-Encoding") == "identity")
    request.headers.erase("Content-Encoding");
  // Such a request has no body, but httplib would read the next one as that.
  if (!request.has_header("Content-Length") && !request.has_header("Transfer-Encoding"))
    request.set_header("Content-Length", "0");
}

// httplib's own pool can leave a connection waiting behind one that streams for minutes.
class ThreadPerConnection final : public httplib::TaskQueue {
 public:
  bool enqueue(std::function<void()> serve) override {
    const std::scoped_lock lock(mutex_);
    if (open_ >= 2 * kMaxConnections) return false;  // Only if threads end slower than they start.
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
  size_t open_ = 0;
};

class ConnectionStream final : public httplib::Stream {
 public:
  explicit ConnectionStream(Connection& connection) : connection_(connection) {}

  ssize_t read(char* data, size_t size) override { return connection_.read({data, size}); }
  ssize_t write(const char* data, size_t size) override { return connection_.write({data, size}); }
  socket_t socket() const override { return connection_.socket(); }

  // read() and write() do their own waiting, and nothing here asks for the rest.
  bool is_readable() const override { return true; }
  bool wait_readable() const override { return true; }
  bool wait_writable() const override { return true; }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  time_t duration() const override { return 0; }

 private:
  Connection& connection_;
};

// httplib's own timeouts start again with every byte, so a trickle would never meet them.
class PacedServer final : public httplib::Server {
 public:
  PacedServer(Connections& connections, const TlsContext* tls)
      : connections_(connections), tls_(tls) {}

  std::string bound_address() const {
    std::string address;
    int port = 0;
    httplib::detail::get_local_ip_and_port(svr_sock_, address, port);
    return address;
  }

 private:
  bool process_and_close_socket(socket_t socket) override {
    Connection connection(connections_, socket, tls_);
    ConnectionStream stream(connection);
    for (bool closed = false; !closed && connection.await_request();) {
      Exchange exchange{.connection = connection};
      this_exchange = &exchange;
      if (!process_request(stream, "", 0, "", 0, connection.spare(), closed, prepare)) break;
    }
    this_exchange = nullptr;
    return true;
  }

  Connections& connections_;
  const TlsContext* tls_;
};

ApiError too_slow() { return {408, "The request came too slowly.", "", "request_timeout"}; }

ApiError too_many_connections() {
  return {503, fmt::format("{} connections are open.", kMaxConnections), "",
          "too_many_connections"};
}

ApiError body_too_large(size_t limit) {
  return {413, fmt::format("The request's body is over the limit of {} MiB.", limit >> 20)};
}

bool announces_too_much(const httplib::Request& request, size_t limit) {
  return request.get_header_value_u64("Content-Length") > limit;
}

class Incoming final : public HttpRequest {
 public:
  Incoming(const httplib::Request& request, const httplib::Response& response,
           const httplib::ContentReader* reader, const HttpHandler& handler,
           std::atomic<size_t>& all_held)
      : request_(request),
        response_(response),
        reader_(reader),
        handler_(handler),
        all_held_(all_held) {}
  ~Incoming() override { all_held_ -= held_; }

  const std::string& method() const override { return request_.method; }
  const std::string& path() const override { return this_exchange->path; }
  std::string header(const std::string& name) const override {
    return request_.get_header_value(name);
  }
  std::string query(const std::string& name) const override {
    return request_.get_param_value(name);
  }

  // httplib takes unread bytes for a sign of life, but a TLS client sends some as it leaves.
  std::function<bool()> departure_test() const override {
    if (!this_exchange->connection.encrypted()) return request_.is_connection_closed;
    return [socket = this_exchange->connection.socket()] {
      pollfd watched{.fd = socket, .events = POLLRDHUP};
      return poll(&watched, 1, 0) > 0;
    };
  }

  // The Content-Type is not looked at: a bare `curl -d` calls its JSON a form.
  std::string read_body() override {
    const size_t limit = handler_.max_body_bytes();
    if (announces_too_much(request_, limit)) throw body_too_large(limit);
    if (request_.is_multipart_form_data())
      throw ApiError(415, "The request's body must be JSON, not a multipart form.");
    std::string body;
    bool fits = true;
    const auto append = [&](const char* data, size_t size) {
      body.append(data, size);
      fits = body.size() <= kSmallBodyBytes || hold(size);
      return fits && body.size() <= limit;
    };
    if (reader_ == nullptr || (*reader_)(append)) return body;
    if (!fits) throw ApiError(429, "Too many large requests are in progress.", "", "queue_full");
    if (this_exchange->connection.server_closing()) throw shutting_down();
    if (this_exchange->connection.timed_out()) throw too_slow();
    if (response_.status == 413 || body.size() > limit) throw body_too_large(limit);
    if (response_.status == 415)
      throw ApiError(415, "The request's Content-Encoding is not supported. Send it uncompressed.");
    throw ApiError(400, "The request's body is incomplete or wrongly framed.");
  }

 private:
  bool hold(size_t bytes) {
    held_ += bytes;
    return (all_held_ += bytes) <= kMaxHeldBodyBytes;
  }

  const httplib::Request& request_;
  const httplib::Response& response_;  // Where httplib says why a body could not be read.
  const httplib::ContentReader* reader_;
  const HttpHandler& handler_;
  std::atomic<size_t>& all_held_;
  size_t held_ = 0;
};

// For a status that httplib has chosen.
ApiError transport_error(int status) {
  if (this_exchange->connection.server_closing()) return shutting_down();
  if (this_exchange->connection.timed_out()) return too_slow();
  if (status == 400)
    return {400, fmt::format("The request's first line or one of its headers is malformed, or it "
                             "has over {} headers or one of over {} bytes.",
                             CPPHTTPLIB_HEADER_MAX_COUNT, CPPHTTPLIB_HEADER_MAX_LENGTH)};
  return status == 413 ? body_too_large(kMaxImageBodyBytes)
                       : ApiError(status, httplib::status_message(status));
}

ConnectionLimits connection_limits(std::optional<std::chrono::seconds> timeout) {
  if (!timeout) return {};
  return {.read_timeout = *timeout, .write_timeout = *timeout};
}

void send(HttpResponse response, const httplib::Request& request, httplib::Response& out) {
  if (response.status >= 400) this_exchange->refusal = response;
  out.status = response.status;
  for (const auto& [name, value] : response.headers) out.set_header(name, value);
  if (!response.stream) {
    out.set_content(std::move(response.body), response.content_type);
    return;
  }
  auto provider = [stream = std::move(response.stream)](size_t, httplib::DataSink& sink) {
    // To httplib, an empty write ends the stream.
    stream([&sink](std::string_view bytes) {
      return bytes.empty() || sink.write(bytes.data(), bytes.size());
    });
    sink.done();
    return true;
  };
  if (request.version == "HTTP/1.0") {  // It has no chunks, so the body ends with the connection.
    out.set_header("Connection", "close");
    out.set_content_provider(response.content_type, std::move(provider));
  } else {
    out.set_chunked_content_provider(response.content_type, std::move(provider));
  }
}

// The usual soft limit, 1,024, is below kMaxConnections.
void allow_many_sockets() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace

std::string header_as_received(const std::string& sent) {
  return httplib::decode_path_component(sent);
}

class HttpServer::Listener {
 public:
  Listener(const std::string& host, int port, HttpHandler& handler, const ConnectionLimits& limits,
           const TlsContext* tls)
      : handler_(handler), connections_(limits), server_(connections_, tls) {
    allow_many_sockets();
    configure();
    route();
    bind(host, port);
    handler_.on_listening(server_.bound_address());
    thread_ = std::thread([this] { server_.listen_after_bind(); });
    server_.wait_until_ready();
  }

  ~Listener() { close({}); }

  void close(std::chrono::steady_clock::time_point deadline) {
    if (!thread_.joinable()) return;
    server_.stop();
    connections_.close(deadline);
    thread_.join();
  }

  int port() const { return port_; }

 private:
  void configure() {
    server_.new_task_queue = [] { return new ThreadPerConnection; };
    server_.set_tcp_nodelay(true);
    server_.set_payload_max_length(kMaxImageBodyBytes);
    server_.set_keep_alive_timeout(kKeepAliveSeconds);  // These two only set the Keep-Alive header.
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
        "/", [this](const httplib::Request& request, httplib::Response& response,
                    const httplib::ContentReader& reader) { answer(request, response, &reader); });
    server_.set_pre_routing_handler(
        [this](const httplib::Request& request, httplib::Response& response) {
          if (request.method == "POST") return Routing::Unhandled;
          answer(request, response, nullptr);
          return Routing::Handled;
        });
    server_.set_expect_100_continue_handler(
        [this](const httplib::Request& request, httplib::Response& response) {
          if (request.method != "POST" || !announces_too_much(request, handler_.max_body_bytes()))
            return 100;
          answer(request, response, nullptr);
          return response.status;
        });
    server_.set_error_handler([this](const httplib::Request& request, httplib::Response& response) {
      const std::optional<HttpResponse>& refusal = this_exchange->refusal;
      response.headers.clear();
      send(refusal ? *refusal : handler_.refuse(transport_error(response.status)), request,
           response);
      return Routing::Handled;
    });
    // httplib sends "Connection: close" after every error, but would go on reading.
    server_.set_post_routing_handler([](const httplib::Request&, httplib::Response& response) {
      if (response.get_header_value("Connection") == "close")
        this_exchange->connection.take_no_more();
    });
  }

  void answer(const httplib::Request& request, httplib::Response& response,
              const httplib::ContentReader* reader) {
    const Connection& connection = this_exchange->connection;
    if (connection.server_closing())
      return send(handler_.refuse(shutting_down()), request, response);
    if (connection.spare() && request.method == "POST")
      return send(handler_.refuse(too_many_connections()), request, response);
    Incoming incoming(request, response, reader, handler_, held_body_bytes_);
    send(handler_.handle(incoming), request, response);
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
  Connections connections_;
  PacedServer server_;
  std::atomic<size_t> held_body_bytes_ = 0;
  int port_ = 0;
  std::thread thread_;
};

HttpServer::HttpServer(const std::string& host, int port, HttpHandler& handler,
                       std::optional<std::chrono::seconds> timeout, const TlsContext* tls)
    : listener_(std::make_unique<Listener>(host, port, handler, connection_limits(timeout), tls)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port(); }

void HttpServer::close(std::chrono::steady_clock::time_point deadline) {
  listener_->close(deadline);
}

}  // namespace tessera
