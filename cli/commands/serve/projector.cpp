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

size_t Projector::file_bytes() const {
  size_t bytes = 0;
  if (file_)
    for (const StoredTensor& tensor : file_->tensors()) bytes += tensor.bytes;
  return bytes;
}

void Projector::load(const std::function<void(const ModelFiles*)>& load) const {
  std::string fault = fault_;
  if (const ModelFiles* const files = file_ ? &*file_ : folder_) {
    try {
      return load(files);
    } catch (const std::runtime_error& error) {
      if (named_) throw;
      fault = error.what();
    }
  }
  load(nullptr);
  if (!fault.empty()) spdlog::warn("images are off: {}", fault);
}

}  // namespace tessera::cli
