// Models from the Hugging Face hub, kept in the cache that huggingface_hub uses.
//
// Failures are thrown as std::runtime_error, with a message fit to show a user.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "weights/model_files.h"

namespace tessera {

struct HubSettings {
  std::string endpoint = "https://huggingface.co";
  std::string token;
  // The first that has a copy of the model is used, or else the very first.
  std::vector<std::filesystem::path> caches;
  bool offline = false;

  // From huggingface_hub's variables and token file, and llama.cpp's LLAMA_CACHE.
  static HubSettings from_environment();
};

struct DownloadProgress {
  std::string_view file;
  uint64_t done = 0;  // Bytes, those of an earlier attempt included. Ends equal to `total`.
  uint64_t total = 0;
};

// Called often during a download. It may throw to abandon it; what has arrived is kept.
using ProgressCallback = std::function<void(const DownloadProgress&)>;

// Draws on standard error: a bar on a terminal, and an occasional line elsewhere.
ProgressCallback progress_bar();

struct HubModel {
  std::string name;      // "owner/name" or "owner/name:QUANT"
  std::string file;      // A GGUF file, in place of QUANT.
  std::string revision;  // A branch, a tag or a commit. Empty for main.
  // Such as "mtp": a drafter whose name starts so is preferred to the model itself.
  std::vector<std::string> drafter_prefixes;
};

// Throws to refuse a model before its weights are downloaded. It sees the metadata, the side files
// and GGUF's list of tensors. Asking for more throws NotDownloaded.
using ModelCheck = std::function<void(const ModelFiles&)>;

// Brings the model into the cache, and gives a path for ModelFiles. If that fails in any way, a
// complete copy that is already there serves.
std::filesystem::path fetch_model(const HubModel& model, const HubSettings& settings,
                                  const ModelCheck& check,
                                  const ProgressCallback& progress = progress_bar());

// The same for the drafter that the model's commit has beside it, if there is one. `fetched` is
// what fetch_model() gave. Offline, only one that is in the cache counts.
std::optional<std::filesystem::path> fetch_drafter(
    const HubModel& model, const std::filesystem::path& fetched, const HubSettings& settings,
    const ModelCheck& check, const ProgressCallback& progress = progress_bar());
// And for its vision projector.
std::optional<std::filesystem::path> fetch_projector(
    const HubModel& model, const std::filesystem::path& fetched, const HubSettings& settings,
    const ModelCheck& check, const ProgressCallback& progress = progress_bar());

}  // namespace tessera
