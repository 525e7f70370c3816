// The API as a whole: its routes, its keys, and its life from loading to draining.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <string>

#include "server/api/dialect.h"
#include "server/api/openai/response_store.h"
#include "server/http/access.h"
#include "server/http/cors.h"
#include "server/http/hosts.h"
#include "server/http/http.h"
#include "server/http/intake.h"
#include "server/limits.h"
#include "server/metrics.h"
#include "server/model_registry.h"
#include "server/page/page.h"
#include "server/request_log.h"

namespace tessera {

struct ServiceOptions {
  ApiKeys keys;
  Cors cors = Cors({});
  AllowedHosts hosts;
  std::string prefix;  // Of every route, such as "/llm".
  bool page = true;
  bool slots = true;
  bool public_metrics = false;
};

// Thread-safe.
class Service final : public HttpHandler {
 public:
  explicit Service(ServiceOptions options);

  // Until this is called, the answer is 503. The models must outlive the last request.
  void serve(ModelRegistry& models) { models_ = &models; }
  // Refuses new generations from now on. True once the others have ended, or false at `deadline`.
  bool drain(Clock::time_point deadline) { return intake_.drain(deadline); }

  // Whether other machines can use it without a key. It must be listening.
  bool is_exposed() const { return !on_loopback_ && !options_.keys.required(); }

  void on_listening(const std::string& address) override { on_loopback_ = is_loopback(address); }
  HttpResponse handle(HttpRequest& request) override;
  HttpResponse refuse(const ApiError& error) override;
  size_t max_body_bytes() const override;

 private:
  struct Route;
  // A request that has been let in.
  struct Call {
    HttpRequest& request;
    RequestLog& log;
    std::string tenant;  // See ApiKeys::authenticate().
  };

  const Route* find_route(const HttpRequest& request) const;
  void refuse_other_sites(const Route* route, const HttpRequest& request, RequestLog& log) const;
  HttpResponse dispatch(const Route* route, HttpRequest& request, RequestLog& log);
  void conclude(HttpResponse& response, RequestLog& log);
  ModelRegistry& models() const;
  ModelPtr acquire(const Call& call, const std::string& name) const;
  ModelStatus observe(const Call& call) const;
  std::unique_lock<std::mutex> reading_lane(const std::string& body);
  template <class Reader>
  auto read(const Call& call, std::string body, const Reader& reader);
  HttpResponse run(const Call& call, Task task,
                   const std::function<Job(Json&, const ServedModel&)>& reader);

  HttpResponse health(const Call& call);
  HttpResponse metrics(const Call& call);
  HttpResponse slots(const Call& call);
  HttpResponse create_response(const Call& call);
  HttpResponse stored_response(const Call& call);
  HttpResponse page(const Call& call);
  HttpResponse properties(const Call& call);
  HttpResponse status(const Call& call);
  HttpResponse list(const Call& call);
  HttpResponse listed_model(const Call& call);
  template <void (ModelRegistry::*Change)(const std::string&)>
  HttpResponse manage(const Call& call);
  template <std::string (*Answer)(const Field&, const ServedModel&)>
  HttpResponse post(const Call& call);
  template <Job (*Read)(const Field&, const ServedModel&), Task kTask = Task::kGenerate>
  HttpResponse generate(const Call& call);

  const ServiceOptions options_;
  bool on_loopback_ = false;
  std::atomic<ModelRegistry*> models_ = nullptr;
  Metrics metrics_;
  Intake intake_;
  ResponseStore responses_;
  std::array<std::mutex, kMaxLargeReadings> reading_lanes_;
  std::atomic<size_t> large_bodies_ = 0;
};

}  // namespace tessera
