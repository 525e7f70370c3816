// Which files hold a model's vision encoder.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "cli/model.h"

namespace tessera::cli {

struct ProjectorFlags {
  std::string path;    // --mmproj
  bool off = false;    // --no-mmproj
  std::string beside;  // One that --models-dir found in the model's folder.
};

// An encoder that the user has named must load. Any other gives way, and the model serves text.
class Projector {
 public:
  // Downloads the repository's projector, if the model comes from one.
  Projector(const ProjectorFlags& flags, const ModelSource& source, const ModelFiles& model);

  // The encoder's weights and workspace. 0 if there is none that can be read.
  size_t device_bytes(const ModelFiles& model, ImageTokenLimits limits) const;
  // Calls `load` with the encoder added to `options`, and perhaps again without it.
  void load(const RunnerOptions& options,
            const std::function<void(const RunnerOptions&)>& load) const;

 private:
  const ModelFiles* files() const { return file_ ? &*file_ : folder_; }
  void find(const ProjectorFlags& flags, const ModelSource& source, const ModelFiles& model);

  bool named_;
  std::optional<ModelFiles> file_;
  const ModelFiles* folder_ = nullptr;  // The model's safetensors, if they hold its encoder.
  std::string fault_;
};

}  // namespace tessera::cli
