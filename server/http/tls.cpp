#include "server/http/tls.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <stdexcept>
#include <system_error>
#include <utility>

namespace tessera {
namespace {

[[noreturn]] void refuse_file(const std::string& path, const char* expected) {
  const unsigned long error = ERR_get_error();
  const char* const reason = ERR_reason_error_string(error);
  ERR_clear_error();
  throw std::runtime_error(fmt::format("{}: cannot use it as {}: {}", path, expected,
                                       ERR_SYSTEM_ERROR(error)
                                           ? std::generic_category().message(ERR_GET_REASON(error))
                                       : reason != nullptr ? reason
                                                           : "it is of another kind"));
}

}  // namespace

TlsContext::TlsContext(const std::string& certificate_file, const std::string& key_file)
    : context_(SSL_CTX_new(TLS_server_method()), SSL_CTX_free) {
  SSL_CTX* const context = context_.get();
  if (context == nullptr) throw std::bad_alloc();
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE);
  // Left alone, OpenSSL would ask the terminal for a passphrase.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  if (SSL_CTX_use_certificate_chain_file(context, certificate_file.c_str()) != 1)
    refuse_file(certificate_file, "a certificate in PEM");
  if (SSL_CTX_use_PrivateKey_file(context, key_file.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1)
    refuse_file(key_file, "the certificate's key, in PEM and without a passphrase");
}

TlsSession::TlsSession(const TlsContext& context, int socket)
    : session_(SSL_new(context.context_.get()), SSL_free) {
  fcntl(socket, F_SETFL, fcntl(socket, F_GETFL) | O_NONBLOCK);
  if (session_ && SSL_set_fd(session_.get(), socket) != 1) session_.reset();
  if (session_) SSL_set_accept_state(session_.get());
}

Transfer TlsSession::read(std::span<char> into) {
  if (!session_) return {};
  size_t bytes = 0;
  ERR_clear_error();
  const int result = SSL_read_ex(session_.get(), into.data(), into.size(), &bytes);
  return outcome(result, bytes);
}

Transfer TlsSession::write(std::string_view bytes) {
  if (!session_) return {};
  size_t written = 0;
  ERR_clear_error();
  const int result = SSL_write_ex(session_.get(), bytes.data(), bytes.size(), &written);
  return outcome(result, written);
}

void TlsSession::say_goodbye() {
  if (session_ && std::exchange(open_, false)) SSL_shutdown(session_.get());
}

Transfer TlsSession::outcome(int result, size_t bytes) {
  switch (SSL_get_error(session_.get(), result)) {
    case SSL_ERROR_NONE: return {static_cast<ssize_t>(bytes)};
    case SSL_ERROR_WANT_READ: return {.awaits = POLLIN};
    case SSL_ERROR_WANT_WRITE: return {.awaits = POLLOUT};
    case SSL_ERROR_ZERO_RETURN: return {0};
    default: session_.reset(); return {};  // OpenSSL allows no further call.
  }
}

}  // namespace tessera
