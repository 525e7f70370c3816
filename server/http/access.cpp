#include "server/http/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include <string_view>

namespace tessera {
namespace {

// Digests are all of one length, so comparing them does not reveal a key's length.
std::string digest(const std::string& key) {
  std::string bytes(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(),
         reinterpret_cast<unsigned char*>(bytes.data()));
  return bytes;
}

std::string bearer_token(const std::string& authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  if (strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) != 0) return {};
  const size_t start = authorization.find_first_not_of(' ', kScheme.size());
  return start == std::string::npos ? "" : authorization.substr(start);
}

}  // namespace

ApiKeys::ApiKeys(const std::vector<std::string>& keys) {
  for (const std::string& key : keys)
    digests_.insert(digests_.end(), {digest(key), digest(header_as_received(key))});
}

std::string ApiKeys::authenticate(const HttpRequest& request) const {
  if (!required()) return {};
  const std::string bearer = bearer_token(request.header("Authorization"));
  const std::string plain = request.header("x-api-key");  // As Anthropic's clients send it.
  // Both count: a gateway may add a key that all its users share to each user's own.
  const std::string offered[] = {digest(bearer), digest(plain)};
  std::string tenant;
  for (size_t i = 0; i < digests_.size(); ++i) {
    bool borne = false;
    for (const std::string& one : offered)
      borne |= CRYPTO_memcmp(one.data(), digests_[i].data(), one.size()) == 0;
    if (borne) tenant += std::to_string(i) + ',';
  }
  if (tenant.empty())
    throw ApiError(
        401,
        bearer.empty() && plain.empty()
            ? "An API key is required: send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            : "The API key is incorrect.",
        "", "invalid_api_key");
  return tenant + ':';
}

}  // namespace tessera
