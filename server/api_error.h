// A refusal or a failure, on its way to the client.
#pragma once

#include <new>
#include <stdexcept>
#include <string>
#include <utility>

namespace tessera {

class ApiError : public std::runtime_error {
 public:
  ApiError(int status, const std::string& message, std::string param = {}, std::string code = {})
      : std::runtime_error(message),
        status_(status),
        param_(std::move(param)),
        code_(std::move(code)) {}

  int status() const { return status_; }
  const std::string& param() const { return param_; }  // The field at fault, if there is one.
  const std::string& code() const { return code_; }    // Never a client's text: it is logged.

 private:
  int status_;
  std::string param_;
  std::string code_;
};

inline ApiError shutting_down() {
  return {503, "The server is shutting down.", "", "shutting_down"};
}

// nginx's status, for the log and the metrics.
inline ApiError client_closed() { return {499, "The client closed the connection."}; }

inline ApiError engine_failed(const std::string& failure) {
  return {503, "The model is unavailable: " + failure + ".", "", "device_failure"};
}

// For an exception that is no ApiError.
inline ApiError unexpected(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr)
    return {503, "The server is out of memory.", "", "out_of_memory"};
  return {500, std::string("Internal error: ") + error.what() + "."};
}

}  // namespace tessera
