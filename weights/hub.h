// Models from the Hugging Face hub, kept in the cache that huggingface_hub uses.
//
// Failures are thrown as std::runtime_error, with a message fit to show a user.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace tessera {

struct HubSettings {
  std::string endpoint = "https://huggingface.co";
  std::string token;
  std::filesystem::path cache;
  bool offline = false;

  // From HF_ENDPOINT, HF_TOKEN or the token file, HF_HUB_CACHE, HF_HOME and HF_HUB_OFFLINE.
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

// Brings "owner/name" or "owner/name:QUANT" into the cache, and gives a path for ModelFiles.
std::filesystem::path fetch_model(std::string_view name,
                                  const HubSettings& settings = HubSettings::from_environment(),
                                  const ProgressCallback& progress = progress_bar());

}  // namespace tessera
