// TLS over a socket that never blocks. httplib's SSLServer does its own waiting, which would pass
// by the limits of connection.h.
#pragma once

#include <sys/types.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>

struct ssl_st;
struct ssl_ctx_st;

namespace tessera {

// A certificate and its key. Copies share them.
class TlsContext {
 public:
  // Both files are PEM. Throws std::runtime_error if they are unusable.
  TlsContext(const std::string& certificate_file, const std::string& key_file);

 private:
  friend class TlsSession;
  std::shared_ptr<ssl_ctx_st> context_;
};

// What came of one attempt to move bytes.
struct Transfer {
  ssize_t bytes = -1;  // As from recv() and send().
  short awaits = 0;    // If not 0, try again after these events of poll().
};

class TlsSession {
 public:
  TlsSession(const TlsContext& context, int socket);

  Transfer read(std::span<char> into);  // The first calls also shake hands.
  Transfer write(std::string_view bytes);
  void say_goodbye();

 private:
  Transfer outcome(int result, size_t bytes);

  std::shared_ptr<ssl_st> session_;
  bool open_ = true;
};

}  // namespace tessera
