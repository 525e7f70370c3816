// Who may use the server.
#pragma once

#include <string>
#include <vector>

#include "server/http.h"

namespace tessera {

class ApiKeys {
 public:
  ApiKeys() = default;  // With no keys, none is asked for.
  // Each list has a key on a line. Throws if there are lists, but no keys.
  explicit ApiKeys(const std::vector<std::string>& lists);

  // Throws ApiError. The time taken does not depend on how much of a key is right.
  void check(const HttpRequest& request) const;

 private:
  std::vector<std::string> digests_;
};

// Whether other machines could use a server that listens at `address`, which is in digits.
bool is_exposed(const std::string& address, const std::vector<std::string>& keys);

}  // namespace tessera
