#include "server/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace tessera {
namespace {

// Digests are all of one length, so comparing them does not tell a key's.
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

ApiKeys::ApiKeys(std::vector<std::string> keys) : digests_(std::move(keys)) {
  if (std::ranges::any_of(digests_, &std::string::empty))
    throw std::invalid_argument("an API key must not be empty");
  std::ranges::transform(digests_, digests_.begin(), digest);
}

void ApiKeys::check(const HttpRequest& request) const {
  if (digests_.empty()) return;
  const std::string bearer = bearer_token(request.header("Authorization"));
  const std::string plain = request.header("x-api-key");  // As Anthropic's clients send it.
  bool accepted = false;
  for (const std::string& offered : {digest(bearer), digest(plain)})
    for (const std::string& known : digests_)
      accepted |= CRYPTO_memcmp(offered.data(), known.data(), known.size()) == 0;
  if (!accepted)
    throw ApiError(
        401,
        bearer.empty() && plain.empty()
            ? "An API key is required: send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            : "The API key is incorrect.",
        "", "invalid_api_key");
}

bool is_exposed(const std::string& address, const std::vector<std::string>& keys) {
  const bool loopback =
      address == "::1" || address.starts_with("127.") || address.starts_with("::ffff:127.");
  return keys.empty() && !loopback;
}

}  // namespace tessera
