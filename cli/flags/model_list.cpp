#include "cli/flags/model_list.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <map>
#include <set>

#include "cli/flags/serve_flags.h"
#include "server/presets.h"
#include "weights/file.h"
#include "weights/hub/choice.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;

// Passed over in a preset, these would leave the server more open than its operator thinks.
constexpr std::string_view kGuards[] = {"--api-key", "--api-key-file", "--allowed-hosts",
                                        "--ssl-cert-file", "--ssl-key-file"};

// The name of the model that a GGUF file starts, or else nothing.
std::string gguf_name(const fs::path& file) {
  constexpr std::string_view kFirstPart = "-00001-of-";
  constexpr size_t kSuffixBytes = std::string_view("-00001-of-00002").size();
  std::string stem = file.stem();
  if (file.extension() != ".gguf" || stem.starts_with('.') || stem.find("mmproj") != stem.npos)
    return {};
  const size_t suffix = stem.size() - std::min(stem.size(), kSuffixBytes);
  if (stem.find("-of-", suffix) != suffix + kFirstPart.find("-of-")) return stem;
  return stem.substr(suffix).starts_with(kFirstPart) ? stem.substr(0, suffix) : "";
}

std::set<fs::path> contents_of(const fs::path& folder, std::error_code& error) {
  return {fs::directory_iterator(folder, error), fs::directory_iterator()};
}

struct FoundModel {
  std::string path;
  std::string projector;  // Only a model in a folder of its own has one.
};

// By name.
std::map<std::string, FoundModel> find_models(const std::string& folder) {
  std::error_code error;
  const std::set<fs::path> paths = contents_of(folder, error);
  if (error) refuse(folder, "{}", error.message());
  std::map<std::string, FoundModel> models;
  for (const fs::path& path : paths) {
    if (!fs::is_directory(path, error)) {
      if (const std::string name = gguf_name(path); !name.empty())
        models.emplace(name, FoundModel{path});
      continue;
    }
    const std::set<fs::path> files = contents_of(path, error);
    const auto gguf =
        std::ranges::find_if(files, [](const fs::path& file) { return !gguf_name(file).empty(); });
    if (gguf != files.end()) {
      const FileChoice projector = choose_projector({files.begin(), files.end()});
      models.emplace(path.filename(),
                     FoundModel{*gguf, projector.gguf.empty() ? "" : projector.gguf.front()});
    } else if (files.contains(path / "config.json")) {
      models.emplace(path.filename(), FoundModel{path});
    }
  }
  return models;
}

std::vector<Preset> read_presets(const std::string& path) try {
  return parse_presets(path.empty() ? "" : read_utf8(path));
} catch (const std::invalid_argument& error) {
  refuse(path, "{}", error.what());
}

// Of a name that may hold any character.
std::string folder_name(const std::string& name) {
  std::string folder;
  for (const unsigned char c : name)
    folder += std::isalnum(c) != 0 || c == '-' ? std::string(1, static_cast<char>(c))
                                               : fmt::format("_{:02x}", c);
  return folder;
}

// One model's settings, from those of the lowest priority up.
class ModelLine {
 public:
  ModelLine(const Translation& line, std::string file)
      : own_(line.blank()), file_(std::move(file)) {}

  void set_path(const std::string& path) {
    own_.settings.push_back({"--model", {"--model", path}, {}});
  }

  void read(const Preset& preset) {
    for (const auto& [name, value, number] : preset.keys) {
      const std::string origin = fmt::format("{}, line {}", file_, number);
      if (name == "load-on-startup")
        load_on_startup_ = own_.read_switch(name, value, origin).value_or(false);
      else if (name != "version" && name != "stop-timeout")
        own_.read_key(name, value, origin);
    }
    for (const std::string_view flag : kGuards)
      if (own_.has(flag)) refuse(file_, "{} is for the whole server: make it a flag", flag);
  }

  ServeOptions finish(const std::string& name, const Translation& line) {
    if (own_.has("--hf-repo"))
      std::erase_if(own_.settings, [](const Setting& own) { return own.origin.empty(); });
    // llama-server names a model of its cache after its repository.
    if (!own_.has("--model") && !own_.has("--hf-repo") && name.find('/') != name.npos)
      own_.settings.push_back({"--hf-repo", {"--hf-repo", name}, {}});
    const auto is_shared = [](const Setting& setting) { return setting.flag != "--alias"; };
    std::erase_if(own_.settings,
                  [&](const Setting& own) { return is_shared(own) && line.has(own.flag); });
    std::ranges::copy_if(line.settings, std::back_inserter(own_.settings), is_shared);

    ServeOptions options;
    try {
      options = read_model_options(own_);
    } catch (const FlagFaults& faults) {
      options.fault = fmt::to_string(fmt::join(faults.lines, "; "));
    }
    if (!own_.has("--alias")) options.aliases.clear();
    std::erase(options.aliases, name);
    options.aliases.insert(options.aliases.begin(), name);
    if (!options.cache.folder.empty()) options.cache.folder += '/' + folder_name(name);
    options.load_on_startup = load_on_startup_;
    options.settings = options.fault;
    for (const Setting& setting : own_.settings)
      options.settings += fmt::format("{}", setting.words);
    return options;
  }

 private:
  Translation own_;
  std::string file_;
  bool load_on_startup_ = false;
};

}  // namespace

std::vector<ServeOptions> list_models(const Translation& line, const SeveralModels& several) {
  const std::map<std::string, FoundModel> found =
      several.folder.empty() ? decltype(found)() : find_models(several.folder);
  const std::vector<Preset> presets = read_presets(several.presets);
  std::map<std::string, const Preset*> sections;
  for (const auto& [name, model] : found) sections[name] = nullptr;
  for (const Preset& preset : std::span(presets).subspan(1)) sections[preset.name] = &preset;

  std::vector<ServeOptions> models;
  for (const auto& [name, section] : sections) {
    ModelLine own(line, several.presets);
    const FoundModel files = found.contains(name) ? found.at(name) : FoundModel();
    if (!files.path.empty()) own.set_path(files.path);
    own.read(presets.front());
    if (section != nullptr) own.read(*section);
    ServeOptions& options = models.emplace_back(own.finish(name, line));
    if (options.model.path == files.path) options.projector.beside = files.projector;
    options.settings += options.projector.beside;
    options.several = several;
    options.runner.shares_devices = several.max_loaded != 1 && sections.size() > 1;
  }
  return models;
}

}  // namespace tessera::cli
