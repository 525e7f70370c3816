// A request's one line in the log.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/api/generation.h"

namespace tessera {

// It is written when this is destroyed. What a client sent may enter only through quote(), and
// never a key, a prompt, or an error's message, which may hold a part of one.
struct RequestLog {
  explicit RequestLog(std::string_view route);
  RequestLog(const RequestLog&) = delete;
  RequestLog& operator=(const RequestLog&) = delete;
  ~RequestLog();

  void quote(std::string_view name, std::string_view text);  // Adds it, cut short and escaped.

  std::string_view route;
  std::string id;
  int status = 0;
  std::string code;  // Of an error.
  std::string quoted;
  std::string cause;                         // Of a fault of the server's own.
  std::shared_ptr<const ServedModel> model;  // It stays loaded for as long as the generation lives.
  std::shared_ptr<const Generation> generation;
  bool silent = false;  // Unless the log is verbose.
  Clock::time_point start = Clock::now();
};

}  // namespace tessera
