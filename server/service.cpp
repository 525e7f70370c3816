#include "server/service.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/anthropic.h"
#include "server/limits.h"
#include "server/model_routes.h"
#include "server/openai.h"

namespace tessera {
namespace {

constexpr std::string_view kNoRoute = "other";

// The time taken depends only on the length of `offered`. `key` is not empty.
bool matches_key(std::string_view offered, std::string_view key) {
  volatile size_t difference = offered.size() ^ key.size();
  for (size_t i = 0; i < offered.size(); ++i)
    difference = difference | static_cast<uint8_t>(offered[i] ^ key[i % key.size()]);
  return difference == 0;
}

std::string bearer_token(const std::string& authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  if (strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) != 0) return {};
  const size_t start = authorization.find_first_not_of(' ', kScheme.size());
  return start == std::string::npos ? "" : authorization.substr(start);
}

using ErrorWording = std::string (*)(const ApiError&);

HttpResponse error_response(const ApiError& error, ErrorWording wording) {
  HttpResponse response{.status = error.status(), .body = wording(error)};
  if (error.status() == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status() == 429 || error.status() == 503)
    response.headers.emplace_back("Retry-After", "1");
  return response;
}

ApiError shutting_down() { return {503, "The server is shutting down.", "", "shutting_down"}; }

}  // namespace

struct Service::Route {
  std::string_view method;
  std::string_view path;  // A final * matches any name.
  HttpResponse (Service::*answer)(HttpRequest&);
  ErrorWording wording = openai::error_body;
  bool needs_key = true;
};

// Counts a generation for as long as it lives.
class Service::Admission {
 public:
  explicit Admission(Service& service) : service_(service) {
    const std::scoped_lock lock(service_.mutex_);
    if (service_.draining_) throw shutting_down();
    if (service_.generations_ >= kMaxGenerations)
      throw ApiError(429, fmt::format("{} requests are running or waiting.", kMaxGenerations), "",
                     "queue_full");
    ++service_.generations_;
  }

  Admission(const Admission&) = delete;
  Admission& operator=(const Admission&) = delete;

  ~Admission() {
    const std::scoped_lock lock(service_.mutex_);
    if (--service_.generations_ == 0) service_.idle_.notify_all();
  }

 private:
  Service& service_;
};

Service::Service(std::vector<std::string> api_keys, Cors cors)
    : api_keys_(std::move(api_keys)), cors_(std::move(cors)) {
  if (std::ranges::any_of(api_keys_, &std::string::empty))
    throw std::invalid_argument("an API key must not be empty");
}

void Service::serve(const ServedModel& model) { model_ = &model; }

void Service::drain() {
  std::unique_lock lock(mutex_);
  draining_ = true;
  idle_.wait(lock, [this] { return generations_ == 0; });
}

const Service::Route* Service::find_route(const std::string& path) {
  static constexpr Route kRoutes[] = {
      {"POST", "/v1/chat/completions", &Service::generate<read_chat>},
      {"POST", "/v1/completions", &Service::generate<read_completion>},
      {"POST", "/v1/responses", &Service::generate<read_response>},
      {"POST", "/v1/messages", &Service::generate<anthropic::read_message>, anthropic::error_body},
      {"POST", "/v1/messages/count_tokens", &Service::post<anthropic::count_tokens>,
       anthropic::error_body},
      {"POST", "/tokenize", &Service::post<tokenize>},
      {"POST", "/detokenize", &Service::post<detokenize>},
      {"GET", "/v1/models", &Service::get<list_models>},
      {"GET", "/v1/models/*", &Service::get<describe_model>},
      {"GET", "/metrics", &Service::metrics},
      {.method = "GET", .path = "/health", .answer = &Service::health, .needs_key = false},
  };
  // A base URL that ends in a slash leaves a doubled one, and people type a final one.
  std::string plain;
  for (const char c : path)
    if (c != '/' || !plain.ends_with('/')) plain += c;
  if (plain.ends_with('/')) plain.pop_back();
  for (const Route& route : kRoutes) {
    const std::string_view stem = route.path.substr(0, route.path.find('*'));
    if (stem == route.path ? plain == stem : plain.starts_with(stem)) return &route;
  }
  return nullptr;
}

HttpResponse Service::handle(HttpRequest& request) {
  const Route* const route = find_route(request.path());
  const ErrorWording wording = route != nullptr ? route->wording : openai::error_body;
  HttpResponse response;
  try {
    response = dispatch(route, request);
  } catch (const ApiError& error) {
    response = error_response(error, wording);
  } catch (const std::bad_alloc&) {
    response = error_response({503, "The server is out of memory.", "", "out_of_memory"}, wording);
  } catch (const std::exception& error) {
    response = error_response({500, fmt::format("Internal error: {}.", error.what())}, wording);
  }
  cors_.add_headers(request, response);
  metrics_.count_response(route != nullptr ? route->path : kNoRoute, response.status);
  return response;
}

HttpResponse Service::refuse(const ApiError& error) {
  metrics_.count_response(kNoRoute, error.status());
  return error_response(error, openai::error_body);
}

HttpResponse Service::dispatch(const Route* route, HttpRequest& request) {
  if (cors_.is_preflight(request)) return {.status = 204};
  if (route == nullptr)
    throw ApiError(404, fmt::format("There is no route {}.", describe(request.path())), "",
                   "unknown_url");
  if ((request.method() == "HEAD" ? "GET" : request.method()) != route->method) {
    HttpResponse response = error_response(
        {405, fmt::format("{} takes only {}.", route->path, route->method)}, route->wording);
    response.headers.emplace_back("Allow", route->method);
    return response;
  }
  if (route->needs_key) check_key(request);
  return (this->*route->answer)(request);
}

void Service::check_key(const HttpRequest& request) const {
  const std::string bearer = bearer_token(request.header("Authorization"));
  const std::string plain = request.header("x-api-key");  // As Anthropic's clients send it.
  bool accepted = api_keys_.empty();
  for (const std::string& key : api_keys_) {
    accepted |= matches_key(bearer, key);
    accepted |= matches_key(plain, key);
  }
  if (!accepted)
    throw ApiError(
        401,
        bearer.empty() && plain.empty()
            ? "An API key is required: send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            : "The API key is incorrect.",
        "", "invalid_api_key");
}

const ServedModel& Service::model() const {
  const ServedModel* const model = model_;
  if (model == nullptr) throw ApiError(503, "The model is loading.", "", "loading");
  return *model;
}

HttpResponse Service::health(HttpRequest& /*request*/) {
  if (const std::string failure = model().engine.failure(); !failure.empty())
    throw ApiError(503, fmt::format("The device has failed: {}.", failure), "", "device_failure");
  const std::scoped_lock lock(mutex_);
  if (draining_) throw shutting_down();
  return {.body = R"({"status":"ok"})"};
}

HttpResponse Service::metrics(HttpRequest& /*request*/) {
  const ServedModel* const model = model_;
  return {.content_type = std::string(Metrics::kContentType),
          .body = metrics_.render(model != nullptr ? &model->engine : nullptr)};
}

template <std::string (*Describe)(const ServedModel&)>
HttpResponse Service::get(HttpRequest& /*request*/) {
  return {.body = Describe(model())};
}

template <std::string (*Answer)(const Field&, const ServedModel&)>
HttpResponse Service::post(HttpRequest& request) {
  const Json body = parse_object(request.read_body());
  return {.body = Answer(Field::of(body), model())};
}

template <Job (*Read)(const Field&, const ServedModel&)>
HttpResponse Service::generate(HttpRequest& request) {
  Job job = Read(Field::of(parse_object(request.read_body())), model());
  const auto admission = std::make_shared<Admission>(*this);
  HttpResponse response = respond(std::move(job), model(), request.departure_test());
  if (response.stream)
    response.stream = [admission, stream = std::move(response.stream)](const HttpWrite& write) {
      stream(write);
    };
  return response;
}

}  // namespace tessera
