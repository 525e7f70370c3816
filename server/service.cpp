#include "server/service.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <typeinfo>
#include <utility>

#include "server/api/anthropic/anthropic.h"
#include "server/api/common_fields.h"
#include "server/api/llama/llama.h"
#include "server/api/logprob_limit.h"
#include "server/api/model_routes.h"
#include "server/api/openai/openai.h"
#include "server/api/retrieval/retrieval.h"

namespace tessera {
namespace {

constexpr std::string_view kNoRoute = "other";

// Flags of a route.
enum Trait : uint8_t {
  kAnthropic = 1,  // Its errors are in that dialect.
  kKeyless = 2,
  kPolled = 4,  // It is asked every few seconds, which would drown the log.
  kOfPage = 8,
  kMetrics = 16,
  kAnyHost = 32,  // A load balancer's probe has a Host of its own choosing.
};

using ErrorWording = std::string (*)(const ApiError&);

HttpResponse error_response(const ApiError& error, ErrorWording wording) {
  HttpResponse response{.status = error.status(), .body = wording(error)};
  if (error.status() == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status() == 429 || error.status() == 503)
    response.headers.emplace_back("Retry-After", "1");
  return response;
}

HttpResponse wrong_method(std::string_view path, std::string_view method, ErrorWording wording) {
  HttpResponse response =
      error_response({405, fmt::format("{} takes only {}.", path, method)}, wording);
  response.headers.emplace_back("Allow", method);
  return response;
}

// A base URL that ends in a slash leaves a doubled one, and people type a final one.
std::string plain_path(const std::string& path) {
  std::string plain;
  for (const char c : path)
    if (c != '/' || !plain.ends_with('/')) plain += c;
  if (plain.size() > 1 && plain.ends_with('/')) plain.pop_back();
  return plain;
}

std::optional<bool> query_flag(const HttpRequest& request, const std::string& name) {
  const std::string value = request.query(name);
  if (value.empty()) return std::nullopt;
  return value == "1" || value == "true";
}

std::string model_name(const Json& body) {
  const Field name = Field::of(body)["model"];
  return name ? name.text() : "";
}

// A stream is written after its handler has returned.
void keep_while_streaming(HttpResponse& response, std::shared_ptr<void> kept) {
  if (!response.stream) return;
  response.stream = [kept = std::move(kept), stream = std::move(response.stream)](
                        const HttpWrite& write) { stream(write); };
}

}  // namespace

struct Service::Route {
  std::string_view method;
  std::string_view path;  // A final * matches any name.
  HttpResponse (Service::*answer)(const Call&);
  int traits = 0;

  bool is(Trait trait) const { return (traits & trait) != 0; }
  ErrorWording wording() const {
    return is(kAnthropic) ? anthropic::error_body : openai::error_body;
  }
};

Service::Service(ServiceOptions options) : options_(std::move(options)) {}

const Service::Route* Service::find_route(const HttpRequest& request) const {
  using enum Task;
  static constexpr Route kRoutes[] = {
      {"POST", "/v1/chat/completions", &Service::generate<read_chat>},
      {"POST", "/v1/completions", &Service::generate<read_completion>},
      {"POST", "/v1/responses", &Service::create_response},
      {"GET", "/v1/responses/*", &Service::stored_response},
      {"DELETE", "/v1/responses/*", &Service::stored_response},
      {"POST", "/v1/messages", &Service::generate<anthropic::read_message>, kAnthropic},
      {"POST", "/v1/messages/count_tokens", &Service::post<anthropic::count_tokens>, kAnthropic},
      {"POST", "/v1/chat/completions/input_tokens", &Service::post<count_chat_tokens>},
      {"POST", "/completion", &Service::generate<llama::read_completion>},
      {"POST", "/completions", &Service::generate<llama::read_completion>},
      {"POST", "/infill", &Service::generate<llama::read_infill>},
      {"POST", "/v1/embeddings", &Service::generate<retrieval::read_openai_embeddings, kEmbed>},
      {"POST", "/embeddings", &Service::generate<retrieval::read_either_embeddings, kEmbed>},
      {"POST", "/embedding", &Service::generate<retrieval::read_llama_embeddings, kEmbed>},
      {"POST", "/v1/rerank", &Service::generate<retrieval::read_rerank, kRank>},
      {"POST", "/v1/reranking", &Service::generate<retrieval::read_rerank, kRank>},
      {"POST", "/v2/rerank", &Service::generate<retrieval::read_rerank, kRank>},
      {"POST", "/apply-template", &Service::post<apply_template>},
      {"GET", "/slots", &Service::slots, kPolled},
      {"POST", "/tokenize", &Service::post<tokenize>},
      {"POST", "/detokenize", &Service::post<detokenize>},
      {"GET", "/v1/models", &Service::list},
      {"GET", "/v1/models/*", &Service::listed_model},
      {"POST", "/v1/models/load", &Service::manage<&ModelRegistry::load>},
      {"POST", "/v1/models/unload", &Service::manage<&ModelRegistry::unload>},
      {"GET", "/props", &Service::properties},
      {"GET", "/metrics", &Service::metrics, kPolled | kMetrics},
      {"GET", "/health", &Service::health, kPolled | kKeyless | kAnyHost},
      {"GET", "/v1/health", &Service::health, kPolled | kKeyless | kAnyHost},
      {"GET", "/status", &Service::status, kOfPage | kPolled},
      {"GET", "/", &Service::page, kOfPage | kKeyless},
      {"GET", "/page.css", &Service::page, kOfPage | kKeyless},
      {"GET", "/page.js", &Service::page, kOfPage | kKeyless},
      {"GET", "/common.js", &Service::page, kOfPage | kKeyless},
      {"GET", "/images.js", &Service::page, kOfPage | kKeyless},
      {"GET", "/live.js", &Service::page, kOfPage | kKeyless},
      {"GET", "/markdown.js", &Service::page, kOfPage | kKeyless},
      {"GET", "/storage.js", &Service::page, kOfPage | kKeyless},
      {"GET", "/libraries.js", &Service::page, kOfPage | kKeyless},
  };
  std::string plain = plain_path(request.path());
  if (!(plain + '/').starts_with(options_.prefix + '/')) return nullptr;
  plain = plain_path('/' + plain.substr(options_.prefix.size()));
  // A base URL often lacks its /v1.
  for (const std::string& path : {plain, "/v1" + plain}) {
    const Route* found = nullptr;
    for (const Route& route : kRoutes) {
      if (route.is(kOfPage) && !options_.page) continue;
      const std::string_view stem = route.path.substr(0, route.path.find('*'));
      const bool matches = stem == route.path ? path == stem : path.starts_with(stem);
      if (matches && (found == nullptr ||
                      (found->method != request.method() && route.method == request.method())))
        found = &route;
    }
    if (found != nullptr) return found;
  }
  return nullptr;
}

HttpResponse Service::handle(HttpRequest& request) {
  const Route* const route = find_route(request);
  const ErrorWording wording = route != nullptr ? route->wording() : openai::error_body;
  const auto log = std::make_shared<RequestLog>(route != nullptr ? route->path : kNoRoute);
  HttpResponse response;
  const auto fail = [&](const ApiError& error) {
    log->code = error.code();
    if (!error.param().empty()) log->quote("param", error.param());
    response = error_response(error, wording);
  };
  try {
    response = dispatch(route, request, *log);
  } catch (const ApiError& error) {
    fail(error);
  } catch (const std::exception& error) {
    log->cause = typeid(error).name();
    fail(unexpected(error));
  }
  log->silent =
      route != nullptr && route->is(kPolled) && (response.status == 200 || response.status == 503);
  options_.cors.add_headers(request, response);
  conclude(response, *log);
  keep_while_streaming(response, log);
  return response;
}

HttpResponse Service::refuse(const ApiError& error) {
  RequestLog log(kNoRoute);
  log.code = error.code();
  HttpResponse response = error_response(error, openai::error_body);
  conclude(response, log);
  return response;
}

// A body is read before its model is known, and one of several may not have loaded yet.
size_t Service::max_body_bytes() const {
  const ModelRegistry* const models = models_;
  if (models == nullptr) return kMaxBodyBytes;
  if (models->options().by_name) return kMaxImageBodyBytes;
  const ModelPtr model = models->status("").model;
  return !model || model->images != nullptr ? kMaxImageBodyBytes : kMaxBodyBytes;
}

void Service::conclude(HttpResponse& response, RequestLog& log) {
  log.status = response.status;
  response.headers.emplace_back("X-Request-Id", log.id);
  metrics_.count_response(log.route, response.status);
}

// A browser hides these refusals from the page, so the log names the flag too.
void Service::refuse_other_sites(const Route* route, const HttpRequest& request,
                                 RequestLog& log) const {
  // A site cannot know a key. Beyond loopback, only the operator knows the server's names.
  const bool host_matters = !options_.keys.required() &&
                            (on_loopback_ || options_.hosts.lists_any()) &&
                            (route == nullptr || !route->is(kAnyHost));
  if (const std::string host = request.header("Host");
      host_matters && !options_.hosts.allows(host)) {
    log.quote("host", host);
    log.quote("see", "--allowed-hosts");
    throw host_refused(host);
  }
  if (!options_.cors.admits(request)) {
    const std::string origin = request.header("Origin");
    log.quote("origin", origin);
    log.quote("see", "--cors-origins");
    throw origin_refused(origin);
  }
}

HttpResponse Service::dispatch(const Route* route, HttpRequest& request, RequestLog& log) {
  refuse_other_sites(route, request, log);
  if (options_.cors.is_preflight(request)) return {.content_type = "text/plain"};
  if (route == nullptr) {
    log.quote("path", request.path());
    throw ApiError(404, fmt::format("There is no route {}.", describe(request.path())), "",
                   "unknown_url");
  }
  if ((request.method() == "HEAD" ? "GET" : request.method()) != route->method)
    return wrong_method(route->path, route->method, route->wording());
  const bool open = route->is(kKeyless) || (route->is(kMetrics) && options_.public_metrics);
  return (this->*route->answer)({request, log, open ? "" : options_.keys.authenticate(request)});
}

ModelRegistry& Service::models() const {
  ModelRegistry* const models = models_;
  if (models == nullptr) throw ApiError(503, "The model is loading.", "", "loading");
  return *models;
}

ModelPtr Service::acquire(const Call& call, const std::string& name) const {
  return models().acquire(name, call.request.departure_test(),
                          query_flag(call.request, "autoload"));
}

// The model of a GET. One that is asleep stays so, and is no less idle for it.
ModelStatus Service::observe(const Call& call) const {
  const std::string name = call.request.query("model");
  if (ModelStatus status = models().status(name); status.model) return status;
  return {.state = ModelState::kLoaded, .model = acquire(call, name)};
}

HttpResponse Service::health(const Call& /*call*/) {
  for (const ModelStatus& status : models().statuses())
    if (const std::string failure = status.model ? status.model->engine.failure() : "";
        !failure.empty())
      throw engine_failed(failure);
  if (intake_.draining()) throw shutting_down();
  return {.body = R"({"status":"ok"})"};
}

HttpResponse Service::metrics(const Call& call) {
  const ModelRegistry* const models = models_;
  const std::string name = call.request.query("model");
  const bool has_model = models != nullptr && !(models->options().by_name && name.empty());
  const ModelPtr model = has_model ? models->status(name).model : nullptr;
  return {.content_type = std::string(Metrics::kContentType),
          .body = metrics_.render(model ? &model->engine : nullptr)};
}

HttpResponse Service::slots(const Call& call) {
  if (!options_.slots) throw ApiError(501, "The server was started with --no-slots.");
  return {.body = describe_slots(*observe(call).model)};
}

HttpResponse Service::properties(const Call& call) {
  if (models().options().by_name && call.request.query("model").empty())
    return {.body = describe_router(models().options())};
  const ModelStatus status = observe(call);
  return {.body = describe_properties(*status.model, status.state != ModelState::kLoaded)};
}

HttpResponse Service::status(const Call& call) {
  return {.body = describe_status(models().status(call.request.query("model")))};
}

HttpResponse Service::list(const Call& call) {
  if (models().options().by_name && query_flag(call.request, "reload").value_or(false)) {
    try {
      models().refresh();
    } catch (const std::runtime_error& error) {
      spdlog::error("{}", error.what());
      throw ApiError(500, "The models could not be listed again. The server's log says why.");
    }
  }
  return {.body = list_models(models())};
}

// A model's name may have slashes.
HttpResponse Service::listed_model(const Call& call) {
  constexpr std::string_view kStem = "/models/";
  const std::string path = plain_path(call.request.path());
  const size_t name = path.find(kStem, options_.prefix.size()) + kStem.size();
  return {.body = describe_model(models(), path.substr(name))};
}

template <void (ModelRegistry::*Change)(const std::string&)>
HttpResponse Service::manage(const Call& call) {
  if (!models().options().by_name)
    throw ApiError(501, "The server was started without --models-dir or --models-preset.");
  const std::string body = call.request.read_body();
  const std::unique_lock lane = reading_lane(body);
  (models().*Change)(model_name(parse_object(body)));
  return {.body = R"({"success":true})"};
}

HttpResponse Service::create_response(const Call& call) {
  return run(call, Task::kGenerate, [&](Json& body, const ServedModel& model) {
    return responses_.read(body, model, call.tenant);
  });
}

HttpResponse Service::stored_response(const Call& call) {
  const std::string path = plain_path(call.request.path());
  const std::string id = path.substr(path.rfind('/') + 1);
  return {.body = call.request.method() == "DELETE" ? responses_.remove(id, call.tenant)
                                                    : responses_.retrieve(id, call.tenant)};
}

HttpResponse Service::page(const Call& call) {
  // The page's links are relative, so its address must end in a slash.
  if (call.request.path() == options_.prefix)
    return {.status = 308, .headers = {{"Location", options_.prefix + '/'}}};
  return page_file(call.log.route);
}

std::unique_lock<std::mutex> Service::reading_lane(const std::string& body) {
  if (body.size() <= kLargeBodyBytes) return {};
  return std::unique_lock(reading_lanes_[large_bodies_++ % reading_lanes_.size()]);
}

template <class Reader>
auto Service::read(const Call& call, std::string body, const Reader& reader) {
  std::unique_lock lane = reading_lane(body);
  Json parsed = parse_object(body);
  const std::string name = model_name(parsed);
  if (models().options().by_name) call.log.quote("model", name);
  ModelPtr& model = call.log.model = models().try_acquire(name);
  if (!model) {  // A request that waits holds only its text.
    parsed = {};
    lane = {};
    model = acquire(call, name);
    lane = reading_lane(body);
    parsed = parse_object(body);
  }
  std::string().swap(body);
  add_default_fields(parsed, *model);
  return reader(parsed, *model);
}

template <std::string (*Answer)(const Field&, const ServedModel&)>
HttpResponse Service::post(const Call& call) {
  return {.body = read(call, call.request.read_body(), [](Json& body, const ServedModel& model) {
            return Answer(Field::of(body), model);
          })};
}

template <Job (*Read)(const Field&, const ServedModel&), Task kTask>
HttpResponse Service::generate(const Call& call) {
  return run(call, kTask,
             [](Json& body, const ServedModel& model) { return Read(Field::of(body), model); });
}

HttpResponse Service::run(const Call& call, Task task,
                          const std::function<Job(Json&, const ServedModel&)>& reader) {
  std::string body = call.request.read_body();
  Stopwatch stopwatch(metrics_);
  const auto place = std::make_shared<Intake::Place>(intake_);  // Before any work is spent on it.
  Job job = read(call, std::move(body), [&](Json& parsed, const ServedModel& model) {
    retrieval::require_task(model, task);
    add_tenant_to_salt(parsed, call.tenant);
    return reader(parsed, model);
  });
  const ServedModel& model = *call.log.model;
  if (!job.stream) limit_logprobs(job.request.work, model);
  place->widen(job.request.work.prompts.size() * job.request.work.choices);
  const auto generation =
      std::make_shared<Generation>(model, std::move(job.request), std::move(stopwatch));
  call.log.id = job.writer->id();
  call.log.generation = generation;
  HttpResponse response = respond(std::move(job), generation, call.request.departure_test());
  keep_while_streaming(response, place);
  return response;
}

}  // namespace tessera
