#include "server/http/hosts.h"

#include <doctest/doctest.h>

#include <string>

namespace tessera {
namespace {

TEST_CASE("a name that only begins with an address is no address") {
  const std::string address = "127.0.0.1";
  CHECK(AllowedHosts().allows(address + ":8080"));
  CHECK_FALSE(AllowedHosts().allows(address + ".example:8080"));
  CHECK_FALSE(AllowedHosts().allows(address + '\0' + ".example:8080"));
}

}  // namespace
}  // namespace tessera
