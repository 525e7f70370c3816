// The API as a whole: its routes, its keys, and its life from loading to draining.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "server/cors.h"
#include "server/dialect.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/served_model.h"

namespace tessera {

// Thread-safe.
class Service final : public HttpHandler {
 public:
  // With no keys, none is asked for.
  explicit Service(std::vector<std::string> api_keys, Cors cors = Cors({}));

  // Until this is called, the answer is 503. The model must outlive the last request.
  void serve(const ServedModel& model);
  // Refuses new generations from now on, and returns when the others have ended.
  void drain();

  HttpResponse handle(HttpRequest& request) override;
  HttpResponse refuse(const ApiError& error) override;

 private:
  struct Route;
  class Admission;

  static const Route* find_route(const std::string& path);
  HttpResponse dispatch(const Route* route, HttpRequest& request);
  void check_key(const HttpRequest& request) const;
  const ServedModel& model() const;

  HttpResponse health(HttpRequest& request);
  HttpResponse metrics(HttpRequest& request);
  template <std::string (*Describe)(const ServedModel&)>
  HttpResponse get(HttpRequest& request);
  template <std::string (*Answer)(const Field&, const ServedModel&)>
  HttpResponse post(HttpRequest& request);
  template <Job (*Read)(const Field&, const ServedModel&)>
  HttpResponse generate(HttpRequest& request);

  const std::vector<std::string> api_keys_;
  const Cors cors_;
  std::atomic<const ServedModel*> model_ = nullptr;
  Metrics metrics_;

  std::mutex mutex_;
  std::condition_variable idle_;
  int generations_ = 0;
  bool draining_ = false;
};

}  // namespace tessera
