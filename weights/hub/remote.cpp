#include "weights/hub/remote.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace tessera {
namespace {

using nlohmann::json;
using namespace std::chrono_literals;

constexpr size_t kMaxReplyBytes = 64 << 20;
constexpr uint64_t kMinHeaderBytes = 256 << 10;
constexpr uint64_t kMaxHeaderBytes = 256 << 20;
constexpr int kMaxPages = 100;
constexpr long kListingStallSeconds = 10;

// The pause doubles after each failure, unless the server asks for a longer one.
struct RetryPolicy {
  int retries;
  std::chrono::seconds max_pause;
};

constexpr std::chrono::milliseconds kFirstPause = 250ms;
constexpr RetryPolicy kBriefRetries{3, 2s};
constexpr RetryPolicy kOutageRetries{7, 10min};

}  // namespace

Listing Remote::list(const std::string& revision) const try {
  const std::string api = fmt::format("{}/api/models/{}", settings_.endpoint, repo_);
  Listing listing{.commit =
                      get_json(api + "/revision/" + escape_segment(revision)).first.at("sha")};
  std::string url = fmt::format("{}/tree/{}?recursive=true", api, escape_path(listing.commit));
  for (int page = 0; !url.empty(); ++page) {
    if (page == kMaxPages) refuse(repo_, "the repository has too many files");
    const auto [entries, next_page] = get_json(url);
    for (const json& entry : entries) {
      if (entry.at("type") != "file") continue;
      const json& stored = entry.contains("lfs") && entry["lfs"].is_object() ? entry["lfs"] : entry;
      RemoteFile file{entry.at("path"), stored.at("oid"), stored.at("size")};
      listing.files[file.path] = file;
    }
    // A mirror may pass on the hub's own link, and our token is for the endpoint alone.
    const size_t path = next_page.find("/api/models/");
    url = path == std::string::npos ? "" : settings_.endpoint + next_page.substr(path);
  }
  return listing;
} catch (const json::exception&) {
  refuse(repo_, "{} did not answer as a model hub does", settings_.endpoint);
}

void Remote::send(const std::string& commit, const RemoteFile& file, uint64_t offset,
                  std::optional<uint64_t> end, const BodySink& sink) const {
  const std::string url =
      fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repo_, commit, escape_path(file.path));
  for (int failures = 0;; ++failures) {
    const HttpReply reply =
        http_get({url, settings_.token, offset, end}, [&](uint64_t at, std::string_view piece) {
          sink(at, piece);
          if (at + piece.size() <= offset) return;
          offset = at + piece.size();
          failures = 0;
        });
    if (offset >= end.value_or(file.size)) return;
    if (!wait_to_retry(reply, failures))
      refuse(repo_, "cannot download {}: {}", quote(file.path), explain(reply));
  }
}

FileStart Remote::start_of(const std::string& commit, const RemoteFile& file) const {
  const std::string path = repo_ + "/" + file.path;
  const auto first = [this, commit, file, path, start = std::string()](uint64_t bytes) mutable {
    if (bytes > kMaxHeaderBytes)
      refuse(path, "its header is longer than {}", format_bytes(kMaxHeaderBytes));
    if (bytes > start.size())
      send(commit, file, start.size(), std::min(std::max(2 * bytes, kMinHeaderBytes), file.size),
           [&](uint64_t at, std::string_view piece) { start.replace(at, piece.size(), piece); });
    return std::string_view(start);
  };
  return {path, file.size, first};
}

// The body, and the URL of the next page.
std::pair<json, std::string> Remote::get_json(const std::string& url) const {
  for (int failures = 0;; ++failures) {
    std::string body;
    const HttpReply reply =
        http_get({.url = url, .token = settings_.token, .stall_seconds = kListingStallSeconds},
                 [&](uint64_t /*at*/, std::string_view piece) {
                   if (body.size() > kMaxReplyBytes) refuse(repo_, "the hub's answer is too long");
                   body += piece;
                 });
    if (reply.error.empty()) return {json::parse(body), reply.next_page};
    // No answer at all mostly means no network, which waiting does not mend.
    if (reply.status == 0 || !wait_to_retry(reply, failures)) refuse(repo_, "{}", explain(reply));
  }
}

// False if it is time to give up. `failures` came before this one, with no progress since.
bool Remote::wait_to_retry(const HttpReply& reply, int failures) const {
  const bool outage = reply.status == 0 || reply.status >= 400;
  const RetryPolicy policy =
      outage && patience_ == Patience::kLong ? kOutageRetries : kBriefRetries;
  if (!reply.may_recover() || failures >= policy.retries || reply.retry_after > policy.max_pause)
    return false;
  const std::chrono::duration<double> pause =
      std::max<std::chrono::milliseconds>(kFirstPause * (1 << failures), reply.retry_after);
  if (outage) spdlog::info("{}: {}; trying again in {} s", repo_, explain(reply), pause.count());
  std::this_thread::sleep_for(pause);
  return true;
}

std::string Remote::explain(const HttpReply& reply) const {
  if (reply.status == 0) return fmt::format("cannot reach {}: {}", settings_.endpoint, reply.error);
  if (reply.status == 404)
    return "not found on the hub (HTTP 404); check the name and the revision";
  if (reply.status == 401 || reply.status == 403)
    return fmt::format("access denied ({}); check the name, and for a private or gated model {}",
                       reply.error,
                       settings_.token.empty() ? "set HF_TOKEN" : "that your token may read it");
  if (reply.error.empty()) return "the server sent less than it announced";
  if (reply.retry_after == 0s) return reply.error;
  return fmt::format("{}, and the hub asks for a pause of {} s", reply.error,
                     reply.retry_after.count());
}

}  // namespace tessera
