#include "server/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include <sstream>
#include <stdexcept>
#include <string_view>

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

// A list may have come from a file, with a byte order mark and a key on each line.
std::vector<std::string> split_keys(std::string_view list) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF", kBlank = " \t\r";
  if (list.starts_with(kByteOrderMark)) list.remove_prefix(kByteOrderMark.size());
  std::vector<std::string> keys;
  std::istringstream lines{std::string(list)};
  for (std::string line; std::getline(lines, line);)
    if (const size_t first = line.find_first_not_of(kBlank); first != std::string::npos)
      keys.push_back(line.substr(first, line.find_last_not_of(kBlank) + 1 - first));
  return keys;
}

}  // namespace

ApiKeys::ApiKeys(const std::vector<std::string>& lists) {
  for (const std::string& list : lists)
    for (const std::string& key : split_keys(list))
      digests_.insert(digests_.end(), {digest(key), digest(header_as_received(key))});
  if (digests_.empty() && !lists.empty())
    throw std::invalid_argument("an API key must not be empty");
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
