// The server's log, which must not stop the server when nobody reads standard error.
#pragma once

#include <memory>

namespace tessera::cli {

// Hands spdlog's lines to a thread that writes them. Make it before any other thread logs.
class BackgroundLog {
 public:
  BackgroundLog();
  BackgroundLog(const BackgroundLog&) = delete;
  BackgroundLog& operator=(const BackgroundLog&) = delete;
  ~BackgroundLog();  // Gives the last lines a moment to come out.

 private:
  class Sink;
  std::shared_ptr<Sink> sink_;
};

}  // namespace tessera::cli
