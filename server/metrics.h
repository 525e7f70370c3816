// What /metrics reports, in Prometheus's text format.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "scheduler/engine.h"

namespace tessera {

// Thread-safe.
class Metrics {
 public:
  static constexpr std::string_view kContentType = "text/plain; version=0.0.4; charset=utf-8";

  Metrics();
  ~Metrics();

  // `route` must come from a fixed set, never from the client.
  void count_response(std::string_view route, int status);
  // For each choice's first token, and for each of its others.
  void count_first_token(const Beginning& beginning, Clock::duration since_arrival);
  void count_next_token(Clock::duration gap);
  void count_failure();

  std::string render(const Engine* engine) const;  // `engine` is null while the model loads.

 private:
  struct Families;
  std::unique_ptr<Families> families_;
};

}  // namespace tessera
