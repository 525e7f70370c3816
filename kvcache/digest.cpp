#include "kvcache/digest.h"

#include <openssl/evp.h>

#include <algorithm>
#include <stdexcept>

namespace tessera {
namespace {

void check(bool succeeded) {
  if (!succeeded) throw std::runtime_error("OpenSSL cannot compute a hash");
}

}  // namespace

Digest sha256(std::initializer_list<Bytes> parts) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  check(context && EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr) == 1);
  for (const Bytes part : parts) {
    const uint64_t size = part.size();
    check(EVP_DigestUpdate(context.get(), &size, sizeof size) == 1 &&
          EVP_DigestUpdate(context.get(), part.data(), part.size()) == 1);
  }
  Digest digest{};
  check(EVP_DigestFinal_ex(context.get(), digest.data(), nullptr) == 1);
  return digest;
}

Checksum::Checksum() : context_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free) {
  constexpr Value kZeros{};
  check(context_ && EVP_EncryptInit_ex(context_.get(), EVP_aes_128_gcm(), nullptr, kZeros.data(),
                                       kZeros.data()) == 1);
}

Checksum& Checksum::add(Bytes bytes) {
  constexpr size_t kMostAtOnce = 1 << 30;  // OpenSSL counts in an int.
  for (size_t done = 0; done < bytes.size(); done += kMostAtOnce) {
    int taken = 0;
    check(EVP_EncryptUpdate(context_.get(), nullptr, &taken,
                            reinterpret_cast<const uint8_t*>(bytes.data() + done),
                            static_cast<int>(std::min(kMostAtOnce, bytes.size() - done))) == 1);
  }
  return *this;
}

Checksum::Value Checksum::finish() {
  Value value{};
  int written = 0;
  check(EVP_EncryptFinal_ex(context_.get(), value.data(), &written) == 1 &&
        EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_GCM_GET_TAG, sizeof value, value.data()) == 1);
  return value;
}

}  // namespace tessera
