#include "cli/commands/serve/projector.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>
#include <stdexcept>

#include "models/vision/vision_model.h"

namespace tessera::cli {

Projector::Projector(const ProjectorFlags& flags, const ModelSource& source,
                     const ModelFiles& model)
    : named_(!flags.path.empty()) {
  if (flags.off) return;
  if (named_) {
    file_.emplace(flags.path);
    return;
  }
  try {
    find(flags, source, model);
  } catch (const std::runtime_error& error) {
    fault_ = error.what();
  }
}

void Projector::find(const ProjectorFlags& flags, const ModelSource& source,
                     const ModelFiles& model) {
  constexpr const char* kUnknown = "tessera lacks this model's vision encoder";
  if (model.format() == FileFormat::kSafetensors) {
    if (has_vision_model(model))
      folder_ = &model;
    else if (model.metadata().contains("vision_config"))
      fault_ = kUnknown;
  } else if (!flags.beside.empty()) {
    file_.emplace(flags.beside);
  } else if (!source.hub.name.empty()) {
    const ModelCheck check = [](const ModelFiles& projector) {
      if (!has_vision_model(projector)) throw std::runtime_error(kUnknown);
    };
    if (const auto path = fetch_projector(source.hub, model.path(), source.hub_settings(), check))
      file_.emplace(*path);
  }
}

size_t Projector::device_bytes(const ModelFiles& model, ImageTokenLimits limits) const try {
  if (files() == nullptr) return 0;
  const std::unique_ptr<Device> ruler = open_device("cpu", {.threads = 1});
  return read_vision_model(*files(), model, limits)->device_bytes(*ruler);
} catch (const std::runtime_error&) {
  return 0;  // load() reports it.
}

void Projector::load(const RunnerOptions& options,
                     const std::function<void(const RunnerOptions&)>& load) const {
  std::string fault = fault_;
  if (files() != nullptr) {
    RunnerOptions seeing = options;
    seeing.vision.files = files();
    seeing.vision.named = named_;
    try {
      return load(seeing);
    } catch (const std::runtime_error& error) {
      if (named_) throw;
      fault = error.what();
    }
  }
  load(options);
  if (!fault.empty()) spdlog::warn("images are off: {}", fault);
}

}  // namespace tessera::cli
