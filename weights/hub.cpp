#include "weights/hub.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>
#include <strings.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>
#include <thread>

#include "weights/file.h"
#include "weights/http.h"
#include "weights/hub_cache.h"
#include "weights/hub_choice.h"
#include "weights/shards.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t kLongestReply = 64 << 20;
constexpr int kMostPages = 100;
constexpr long kListingStallSeconds = 10;
constexpr int kMostFruitlessAttempts = 4;
constexpr std::chrono::milliseconds kFirstPause{250};

constexpr const char* kSideFiles[] = {
    "config.json",           "generation_config.json",  "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"};

std::string variable(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

fs::path path_variable(const char* name, const fs::path& otherwise) {
  return expand_tilde(variable(name, otherwise));
}

struct ModelName {
  std::string repo, quant;
};

ModelName parse_name(std::string_view name) {
  const size_t colon = name.find(':');
  const std::string repo(name.substr(0, colon));
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
  };
  if (std::ranges::count(repo, '/') != 1 || !std::ranges::all_of(repo, allowed) ||
      repo.front() == '/' || repo.front() == '.' || repo.back() == '/' || repo.back() == '.')
    throw std::runtime_error(
        fmt::format("{} is not a model's name on the hub, which is OWNER/NAME or OWNER/NAME:QUANT",
                    quote(name)));
  return {repo, colon == std::string_view::npos ? "" : std::string(name.substr(colon + 1))};
}

struct Listing {
  std::string commit;
  std::map<std::string, RemoteFile> files;
};

// One repository on the hub.
class Remote {
 public:
  Remote(const HubSettings& settings, std::string repo)
      : settings_(settings), repo_(std::move(repo)) {}

  Listing list() const try {
    const std::string api = fmt::format("{}/api/models/{}", settings_.endpoint, repo_);
    Listing listing{.commit = get_json(api + "/revision/main").first.at("sha")};
    std::string url = fmt::format("{}/tree/{}?recursive=true", api, escape_path(listing.commit));
    for (int page = 0; !url.empty(); ++page) {
      if (page == kMostPages) refuse(repo_, "the repository has too many files");
      const auto [entries, next_page] = get_json(url);
      for (const json& entry : entries) {
        if (entry.at("type") != "file") continue;
        const json& stored =
            entry.contains("lfs") && entry["lfs"].is_object() ? entry["lfs"] : entry;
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

  // Carries on after a broken connection for as long as each attempt gets further.
  void send(const std::string& commit, const RemoteFile& file, uint64_t offset,
            const BodySink& sink) const {
    const std::string url = fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repo_, commit,
                                        escape_path(file.path));
    for (int fruitless = 0;;) {
      const uint64_t before = offset;
      const HttpReply reply =
          http_get({url, settings_.token, offset}, [&](uint64_t at, std::string_view piece) {
            sink(at, piece);
            offset = std::max<uint64_t>(offset, at + piece.size());
          });
      if (offset == file.size) return;
      fruitless = offset > before ? 0 : fruitless + 1;
      if (!reply.may_recover() || fruitless == kMostFruitlessAttempts)
        refuse(repo_, "cannot download {}: {}", quote(file.path), explain(reply));
      std::this_thread::sleep_for(kFirstPause * (1 << fruitless));
    }
  }

 private:
  std::pair<json, std::string> get_json(const std::string& url) const {
    std::string body;
    const HttpReply reply = http_get({url, settings_.token, 0, kListingStallSeconds},
                                     [&](uint64_t, std::string_view piece) {
                                       if (body.size() > kLongestReply)
                                         refuse(repo_, "the hub's answer is too long");
                                       body += piece;
                                     });
    if (!reply.error.empty()) refuse(repo_, "{}", explain(reply));
    return {json::parse(body), reply.next_page};
  }

  std::string explain(const HttpReply& reply) const {
    if (reply.status == 0)
      return fmt::format("cannot reach {}: {}", settings_.endpoint, reply.error);
    if (reply.status == 404) return "not found on the hub (HTTP 404); check the name";
    if (reply.status == 401 || reply.status == 403)
      return fmt::format("access denied ({}); check the name, and for a private or gated model {}",
                         reply.error,
                         settings_.token.empty() ? "set HF_TOKEN" : "that your token may read it");
    return reply.error.empty() ? "the server sent less than it announced" : reply.error;
  }

  const HubSettings& settings_;
  std::string repo_;
};

// The shards of a safetensors snapshot, whose index, if it needs one, must be there already.
std::vector<std::string> weights_in(const fs::path& snapshot, bool single_file) {
  return single_file ? std::vector<std::string>{kSafetensorsFile}
                     : safetensors_shards(snapshot / kSafetensorsIndex);
}

std::optional<fs::path> find_in_snapshot(const fs::path& snapshot, const std::string& quant) {
  std::vector<std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot))
    if (entry.is_regular_file()) files.push_back(entry.path().lexically_relative(snapshot));
  const auto has = [&](const std::string& file) { return fs::exists(snapshot / file); };
  const FileChoice choice = choose_files(files, quant);
  if (!choice.gguf.empty() && std::ranges::all_of(choice.gguf, has))
    return snapshot / choice.gguf.front();
  if (choice.safetensors && has("config.json") &&
      std::ranges::all_of(weights_in(snapshot, has(kSafetensorsFile)), has))
    return snapshot;
  return std::nullopt;
}

std::optional<fs::path> find_in_cache(const RepoCache& cache, const std::string& quant) {
  for (const fs::path& snapshot : cache.snapshots())
    if (std::optional<fs::path> model = find_in_snapshot(snapshot, quant)) return model;
  return std::nullopt;
}

FileChoice require_choice(const Listing& listing, const ModelName& name) {
  const auto paths = std::views::keys(listing.files);
  const std::vector<std::string> files(paths.begin(), paths.end());
  FileChoice choice = choose_files(files, name.quant);
  if (choice.safetensors || !choice.gguf.empty()) return choice;
  const std::vector<std::string> models = gguf_models(files);
  if (models.empty())
    refuse(name.repo, "the repository has no GGUF {}",
           name.quant.empty() ? "or safetensors model" : "files; leave out the :QUANT");
  refuse(name.repo, "no file has the quantisation {}; add :QUANT for one of {}",
         quote(name.quant.empty() ? kDefaultQuant : name.quant), models);
}

fs::path download_model(const Remote& remote, const Listing& listing, const RepoCache& cache,
                        const ModelName& name, const ProgressCallback& progress) {
  const auto fetch = [&](const std::string& path) {
    if (!listing.files.contains(path)) refuse(name.repo, "the repository lacks {}", quote(path));
    const RemoteFile& file = listing.files.at(path);
    if (file.hash.starts_with('*'))  // The hub hides checksums from those who may not download.
      refuse(name.repo, "the model is gated: accept its terms on the hub, and set HF_TOKEN");
    cache.add(listing.commit, file, [&](uint64_t offset, const BodySink& sink) {
      remote.send(listing.commit, file, offset, [&](uint64_t at, std::string_view piece) {
        sink(at, piece);
        if (progress) progress({path, at + piece.size(), file.size});
      });
    });
  };
  const fs::path snapshot = cache.snapshot(listing.commit);
  const FileChoice choice = require_choice(listing, name);
  if (choice.safetensors) {
    const bool single_file = listing.files.contains(kSafetensorsFile);
    for (const char* side_file : kSideFiles)
      if (listing.files.contains(side_file)) fetch(side_file);
    if (!single_file) fetch(kSafetensorsIndex);
    std::ranges::for_each(weights_in(snapshot, single_file), fetch);
  }
  std::ranges::for_each(choice.gguf, fetch);
  cache.set_main(listing.commit);
  return choice.safetensors ? snapshot : snapshot / choice.gguf.front();
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path caches = path_variable("XDG_CACHE_HOME", "~/.cache");
  const fs::path home = path_variable("HF_HOME", caches / "huggingface");
  const fs::path token_file = path_variable("HF_TOKEN_PATH", home / "token");
  const std::string offline = variable("HF_HUB_OFFLINE");

  HubSettings settings;
  settings.endpoint = variable("HF_ENDPOINT", settings.endpoint);
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  settings.cache = path_variable("HF_HUB_CACHE", home / "hub");
  settings.token = variable("HF_TOKEN");
  std::error_code unreadable;
  if (settings.token.empty() && fs::exists(token_file, unreadable))
    settings.token = read_text(token_file);
  std::erase_if(settings.token, [](unsigned char c) { return c <= ' '; });
  for (const char* yes : {"1", "true", "yes", "on"})
    if (strcasecmp(offline.c_str(), yes) == 0) settings.offline = true;
  return settings;
}

fs::path fetch_model(std::string_view name, const HubSettings& settings,
                     const ProgressCallback& progress) {
  const ModelName model = parse_name(name);
  const RepoCache cache(settings.cache, model.repo);
  if (settings.offline) {
    if (const std::optional<fs::path> cached = find_in_cache(cache, model.quant)) return *cached;
    refuse(name, "not in the cache at {}, and HF_HUB_OFFLINE is set", settings.cache.string());
  }

  const Remote remote(settings, model.repo);
  Listing listing;
  try {
    listing = remote.list();
  } catch (const std::runtime_error& error) {
    const std::optional<fs::path> cached = find_in_cache(cache, model.quant);
    if (!cached) throw;
    spdlog::warn("{}; using the cached copy", error.what());
    return *cached;
  }
  return download_model(remote, listing, cache, model, progress);
}

}  // namespace tessera
