// One repository on the hub: its listing and its files, with retries.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "weights/formats.h"
#include "weights/hub/cache.h"
#include "weights/hub/http.h"
#include "weights/hub/hub.h"

namespace tessera {

struct Listing {
  std::string commit;
  std::map<std::string, RemoteFile> files;
};

// Whether to sit out an outage or a rate limit. With a cached copy at hand, that is not worth it.
enum class Patience : uint8_t { kShort, kLong };

class Remote {
 public:
  Remote(const HubSettings& settings, std::string repo, Patience patience)
      : settings_(settings), repo_(std::move(repo)), patience_(patience) {}

  Listing list(const std::string& revision) const;
  // Carries on after a broken connection for as long as each attempt gets further.
  void send(const std::string& commit, const RemoteFile& file, uint64_t offset,
            std::optional<uint64_t> end, const BodySink& sink) const;
  FileStart start_of(const std::string& commit, const RemoteFile& file) const;

 private:
  std::pair<nlohmann::json, std::string> get_json(const std::string& url) const;
  bool wait_to_retry(const HttpReply& reply, int failures) const;
  std::string explain(const HttpReply& reply) const;

  const HubSettings& settings_;
  std::string repo_;
  Patience patience_;
};

}  // namespace tessera
