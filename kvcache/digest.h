// Hashes that name the cache's contents, and checksums that guard them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>

struct evp_cipher_ctx_st;

namespace tessera {

using Bytes = std::span<const std::byte>;
using Digest = std::array<uint8_t, 32>;

template <class Range>
Bytes bytes_of(const Range& range) {
  return std::as_bytes(std::span(range));
}

// Of the parts, each with its length, so that no two lists of parts give the same input.
Digest sha256(std::initializer_list<Bytes> parts);

// GMAC with a public key: several times quicker than SHA-256. It detects damage, not forgery.
class Checksum {
 public:
  using Value = std::array<uint8_t, 16>;

  Checksum();

  Checksum& add(Bytes bytes);
  Value finish();

 private:
  std::unique_ptr<evp_cipher_ctx_st, void (*)(evp_cipher_ctx_st*)> context_;
};

}  // namespace tessera
