// The server's log, which must not stop the server when nobody reads standard error.
#pragma once

#include <memory>
#include <string>

namespace tessera::cli {

struct LogOptions {
  int verbosity = 3;  // As in llama.cpp: 1 is errors, 2 warnings, 3 the usual and 4 everything.
  std::string file;   // It gets the same lines as standard error.
};

// Hands spdlog's lines to a thread that writes them. Make it before any other thread logs.
class BackgroundLog {
 public:
  explicit BackgroundLog(const LogOptions& options);  // Throws if the file cannot be opened.
  BackgroundLog(const BackgroundLog&) = delete;
  BackgroundLog& operator=(const BackgroundLog&) = delete;
  ~BackgroundLog();  // Gives the last lines a moment to come out.

 private:
  class Sink;
  std::shared_ptr<Sink> sink_;
};

}  // namespace tessera::cli
