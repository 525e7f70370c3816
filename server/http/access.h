// Who may use the server.
#pragma once

#include <string>
#include <vector>

#include "server/http/http.h"

namespace tessera {

class ApiKeys {
 public:
  ApiKeys() = default;                                     // With no keys, none is asked for.
  explicit ApiKeys(const std::vector<std::string>& keys);  // None of them may be empty.

  bool required() const { return !digests_.empty(); }

  // Returns the request's tenant: a name for the set of valid keys that it bears, which is a prefix
  // of no other set's. Throws ApiError if there are none. The time taken does not depend on how
  // much of a key is right.
  std::string authenticate(const HttpRequest& request) const;

 private:
  std::vector<std::string> digests_;
};

}  // namespace tessera
