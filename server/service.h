// The API as a whole: its routes, its keys, and its life from loading to draining.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <string>

#include "server/access.h"
#include "server/cors.h"
#include "server/dialect.h"
#include "server/http.h"
#include "server/intake.h"
#include "server/limits.h"
#include "server/metrics.h"
#include "server/page.h"
#include "server/request_log.h"
#include "server/served_model.h"

namespace tessera {

struct ServiceOptions {
  ApiKeys keys;
  Cors cors = Cors({});
  bool page = true;
  bool public_metrics = false;
};

// Thread-safe.
class Service final : public HttpHandler {
 public:
  explicit Service(ServiceOptions options);

  // Until this is called, the answer is 503. The model must outlive the last request.
  void serve(const ServedModel& model);
  // Refuses new generations from now on. True once the others have ended, or false at `deadline`.
  bool drain(Clock::time_point deadline) { return intake_.drain(deadline); }

  HttpResponse handle(HttpRequest& request) override;
  HttpResponse refuse(const ApiError& error) override;

 private:
  struct Route;

  const Route* find_route(const std::string& path) const;
  HttpResponse dispatch(const Route* route, HttpRequest& request, RequestLog& log);
  void conclude(HttpResponse& response, RequestLog& log);
  const ServedModel& model() const;
  template <class Result>
  Result read(std::string body, Result (*reader)(const Field&, const ServedModel&));

  HttpResponse health(HttpRequest& request, RequestLog& log);
  HttpResponse metrics(HttpRequest& request, RequestLog& log);
  template <PageFile File>
  HttpResponse page(HttpRequest& request, RequestLog& log);
  template <std::string (*Describe)(const ServedModel&)>
  HttpResponse get(HttpRequest& request, RequestLog& log);
  template <std::string (*Answer)(const Field&, const ServedModel&)>
  HttpResponse post(HttpRequest& request, RequestLog& log);
  template <Job (*Read)(const Field&, const ServedModel&)>
  HttpResponse generate(HttpRequest& request, RequestLog& log);

  const ServiceOptions options_;
  std::atomic<const ServedModel*> model_ = nullptr;
  Metrics metrics_;
  Intake intake_;
  std::array<std::mutex, kMaxLargeReadings> reading_lanes_;
  std::atomic<size_t> large_bodies_ = 0;
};

}  // namespace tessera
