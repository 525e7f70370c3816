#include "weights/hub/hub.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>
#include <strings.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <optional>
#include <ranges>

#include "weights/file.h"
#include "weights/formats.h"
#include "weights/hub/cache.h"
#include "weights/hub/choice.h"
#include "weights/hub/remote.h"
#include "weights/shards.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSideFiles[] = {
    "config.json",           "generation_config.json",    "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json",   "chat_template.jinja",
    "chat_template.json",    "preprocessor_config.json",  "processor_config.json",
    "modules.json",          "sentence_bert_config.json", "config_sentence_transformers.json"};

// sentence-transformers keeps each module's settings in a folder such as 1_Pooling.
bool is_side_file(const std::string& path) {
  return std::ranges::count(kSideFiles, path) > 0 ||
         (path.find('_') == 1 && std::isdigit(static_cast<uint8_t>(path[0])) != 0 &&
          path.substr(path.find('/') + 1) == "config.json");
}

std::string variable(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

fs::path path_variable(const char* name, const fs::path& otherwise) {
  return expand_tilde(variable(name, otherwise));
}

struct ModelName {
  std::string repo, quant, revision;
  std::vector<std::string> drafter_prefixes;

  FileChoice choose(const std::vector<std::string>& files) const {
    FileChoice drafter = choose_drafter(files, drafter_prefixes, quant);
    return drafter.gguf.empty() ? choose_files(files, quant) : drafter;
  }
};

ModelName parse_name(const HubModel& model) {
  const std::string& name = model.name;
  const size_t colon = name.find(':');
  const std::string repo = name.substr(0, colon);
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
  };
  if (std::ranges::count(repo, '/') != 1 || !std::ranges::all_of(repo, allowed) ||
      repo.front() == '/' || repo.front() == '.' || repo.back() == '/' || repo.back() == '.')
    throw std::runtime_error(
        fmt::format("{} is not a model's name on the hub, which is OWNER/NAME or OWNER/NAME:QUANT",
                    quote(name)));
  const std::string quant = colon == std::string::npos ? "" : name.substr(colon + 1);
  return {repo, model.file.empty() ? quant : model.file,
          model.revision.empty() ? kMainBranch : model.revision, model.drafter_prefixes};
}

// The shards of a safetensors snapshot, whose index, if it needs one, must be there already.
std::vector<std::string> weights_in(const fs::path& snapshot, bool single_file) {
  return single_file ? std::vector<std::string>{kSafetensorsFile}
                     : safetensors_shards(snapshot / kSafetensorsIndex);
}

bool has_all(const fs::path& snapshot, const std::vector<std::string>& files) {
  return std::ranges::all_of(files,
                             [&](const std::string& file) { return fs::exists(snapshot / file); });
}

// Less the shards of an incomplete model.
std::vector<std::string> files_in(const fs::path& snapshot) {
  std::vector<std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot))
    if (entry.is_regular_file()) files.push_back(entry.path().lexically_relative(snapshot));
  std::erase_if(files,
                [&](const std::string& file) { return !has_all(snapshot, gguf_shards(file)); });
  return files;
}

std::optional<fs::path> find_in_snapshot(const fs::path& snapshot, const FileChoice& choice) {
  if (!choice.gguf.empty() && has_all(snapshot, choice.gguf)) return snapshot / choice.gguf.front();
  const bool single_file = fs::exists(snapshot / kSafetensorsFile);
  if (choice.safetensors &&
      has_all(snapshot, {"config.json", single_file ? kSafetensorsFile : kSafetensorsIndex}) &&
      has_all(snapshot, weights_in(snapshot, single_file)))
    return snapshot;
  return std::nullopt;
}

// A complete copy of the model.
struct CachedCopy {
  RepoCache cache;
  fs::path path;
  bool guessed;  // Chosen among the cached files alone: the hub may have a better match.
};

// A snapshot's model is the one that its saved listing chooses. Failing that, it is `current`, the
// choice from the hub's listing of today.
std::optional<CachedCopy> find_copy(const std::vector<fs::path>& folders, const ModelName& name,
                                    const FileChoice* current = nullptr) {
  for (const fs::path& folder : folders) {
    const RepoCache cache(folder, name.repo);
    for (const fs::path& snapshot : cache.snapshots(name.revision)) {
      const auto listing = cache.listing(snapshot.filename());
      const bool guessed = !listing && current == nullptr;
      const FileChoice choice = guessed   ? name.choose(files_in(snapshot))
                                : listing ? name.choose(*listing)
                                          : *current;
      if (const std::optional<fs::path> path = find_in_snapshot(snapshot, choice))
        return CachedCopy{cache, *path, guessed};
    }
  }
  return std::nullopt;
}

Patience patience_with(const std::optional<CachedCopy>& copy) {
  return copy && !copy->guessed ? Patience::kShort : Patience::kLong;
}

FileChoice require_choice(const std::vector<std::string>& files, const ModelName& name) {
  FileChoice choice = name.choose(files);
  if (choice.safetensors || !choice.gguf.empty()) return choice;
  const std::vector<std::string> models = gguf_models(files);
  if (models.empty())
    refuse(name.repo, "the repository has no GGUF {}",
           name.quant.empty() ? "or safetensors model" : "files; leave out the :QUANT");
  refuse(name.repo, "no model matches {}; choose one of {}", quote(name.quant), models);
}

// Brings one commit's files into the cache.
class Download {
 public:
  Download(const ModelName& name, const Remote& remote, const RepoCache& cache,
           const Listing& listing, const ProgressCallback& progress)
      : name_(name),
        remote_(remote),
        cache_(cache),
        progress_(progress),
        listing_(listing),
        snapshot_(cache.snapshot(listing_.commit)) {}

  fs::path run(const FileChoice& choice, const ModelCheck& check) const {
    const std::vector<std::string> weights = choice.safetensors ? fetch_side_files() : choice.gguf;
    const auto is_cached = [&](const std::string& path) {
      return cache_.has(listing_.commit, listed(path));
    };
    if (std::ranges::count_if(weights, is_cached) < std::ssize(weights))
      check(ModelFiles(choice.safetensors ? read_safetensors_config(snapshot_) : headers(weights)));
    for (const std::string& path : weights) fetch(path);
    cache_.set_ref(name_.revision, listing_.commit);
    return choice.safetensors ? snapshot_ : snapshot_ / weights.front();
  }

 private:
  const RemoteFile& listed(const std::string& path) const {
    const auto found = listing_.files.find(path);
    if (found == listing_.files.end()) refuse(name_.repo, "the repository lacks {}", quote(path));
    // The hub hides checksums from those who may not download.
    if (found->second.hash.starts_with('*'))
      refuse(name_.repo, "the model is gated: accept its terms on the hub, and set HF_TOKEN");
    return found->second;
  }

  void fetch(const std::string& path) const {
    const RemoteFile& file = listed(path);
    cache_.add(listing_.commit, file, [&](uint64_t offset, const BodySink& sink) {
      remote_.send(listing_.commit, file, offset, {}, [&](uint64_t at, std::string_view piece) {
        sink(at, piece);
        if (progress_) progress_({path, at + piece.size(), file.size});
      });
    });
  }

  // Gives the names of the safetensors files.
  std::vector<std::string> fetch_side_files() const {
    const bool single_file = listing_.files.contains(kSafetensorsFile);
    for (const std::string& path : std::views::keys(listing_.files))
      if (is_side_file(path)) fetch(path);
    if (!single_file) fetch(kSafetensorsIndex);
    return weights_in(snapshot_, single_file);
  }

  FileContents headers(const std::vector<std::string>& shards) const {
    std::vector<FileStart> starts;
    starts.reserve(shards.size());
    for (const std::string& shard : shards)
      starts.push_back(remote_.start_of(listing_.commit, listed(shard)));
    return read_gguf_headers(starts);
  }

  const ModelName& name_;
  const Remote& remote_;
  const RepoCache& cache_;
  const ProgressCallback& progress_;
  const Listing& listing_;
  fs::path snapshot_;
};

// Chooses among a commit's files, for a model in a folder of it.
using Chooser = std::function<FileChoice(const std::vector<std::string>&, const std::string&)>;

std::optional<fs::path> fetch_beside(const HubModel& model, const fs::path& fetched,
                                     const Chooser& choose, const HubSettings& settings,
                                     const ModelCheck& check, const ProgressCallback& progress) {
  ModelName name = parse_name({.name = model.name});
  for (const fs::path& folder : settings.caches) {
    const RepoCache cache(folder, name.repo);
    const std::optional<std::string> commit = cache.commit_of(fetched);
    if (!commit) continue;
    const fs::path snapshot = cache.snapshot(*commit);
    const FileChoice choice = choose(cache.listing(*commit).value_or(files_in(snapshot)),
                                     fetched.lexically_relative(snapshot).parent_path());
    if (std::optional<fs::path> path = find_in_snapshot(snapshot, choice)) return path;
    if (choice.gguf.empty() || settings.offline) break;
    name.revision = *commit;
    const Remote remote(settings, name.repo, Patience::kShort);
    return Download(name, remote, cache, remote.list(*commit), progress).run(choice, check);
  }
  return std::nullopt;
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
  if (const fs::path llama = path_variable("LLAMA_CACHE", ""); !llama.empty())
    settings.caches.push_back(llama);
  settings.caches.push_back(
      path_variable("HF_HUB_CACHE", path_variable("HUGGINGFACE_HUB_CACHE", home / "hub")));
  settings.token = variable("HF_TOKEN");
  std::error_code unreadable;
  if (settings.token.empty() && fs::exists(token_file, unreadable))
    settings.token = read_text(token_file);
  std::erase_if(settings.token, [](unsigned char c) { return c <= ' '; });
  for (const char* yes : {"1", "true", "yes", "on"})
    if (strcasecmp(offline.c_str(), yes) == 0) settings.offline = true;
  return settings;
}

fs::path fetch_model(const HubModel& model, const HubSettings& settings, const ModelCheck& check,
                     const ProgressCallback& progress) {
  const ModelName name = parse_name(model);
  std::optional<CachedCopy> copy = find_copy(settings.caches, name);
  if (settings.offline) {
    if (copy) return copy->path;
    refuse(model.name, "not in the cache at {}, and --offline or HF_HUB_OFFLINE is set",
           settings.caches.front().string());
  }
  try {
    const Listing listing = Remote(settings, name.repo, patience_with(copy)).list(name.revision);
    const auto paths = std::views::keys(listing.files);
    const std::vector<std::string> files(paths.begin(), paths.end());
    const FileChoice choice = require_choice(files, name);
    if (copy) copy->cache.save_listing(listing.commit, files);  // It may disprove a guess.
    copy = find_copy(settings.caches, name, &choice);

    const RepoCache cache = copy ? copy->cache : RepoCache(settings.caches.front(), name.repo);
    const Remote remote(settings, name.repo, patience_with(copy));
    fs::path path = Download(name, remote, cache, listing, progress).run(choice, check);
    cache.save_listing(listing.commit, files);
    return path;
  } catch (const std::runtime_error& error) {
    if (!copy) throw;
    spdlog::warn("{}; using the cached copy at {}", error.what(), copy->path.string());
    return copy->path;
  }
}

std::optional<fs::path> fetch_drafter(const HubModel& model, const fs::path& fetched,
                                      const HubSettings& settings, const ModelCheck& check,
                                      const ProgressCallback& progress) {
  std::string quant = parse_name({.name = model.name}).quant;
  if (quant.ends_with(".gguf")) quant.clear();  // That names the model, not a drafter.
  const auto choose = [&](const std::vector<std::string>& files, const std::string& folder) {
    return choose_drafter(files, model.drafter_prefixes, quant, folder);
  };
  return fetch_beside(model, fetched, choose, settings, check, progress);
}

std::optional<fs::path> fetch_projector(const HubModel& model, const fs::path& fetched,
                                        const HubSettings& settings, const ModelCheck& check,
                                        const ProgressCallback& progress) {
  return fetch_beside(model, fetched, choose_projector, settings, check, progress);
}

}  // namespace tessera
