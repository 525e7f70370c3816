// Puts a model on a device, and gives the runner that drives it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/device.h"
#include "models/runner.h"
#include "weights/model_files.h"

namespace tessera {

// A zero, or an empty device, asks for the default.
struct RunnerOptions {
  std::string device;  // --device; by default the best there is.
  std::string kernels = "auto";
  int threads = 0;                          // -t
  int pool_tokens = 0;                      // -c
  int slots = 0;                            // -np
  int step_tokens = 0;                      // -ub
  TensorType key_type = TensorType::F16;    // -ctk
  TensorType value_type = TensorType::F16;  // -ctv
  std::optional<TensorType> quantise;       // --quantize: Q8_0 or Q4_0
  int least_saves = 0;                      // Windows and states that there must be room to save.
  bool early_exit = true;  // False, for tests: every row passes through every layer.
};

struct ModelSummary {
  std::string family;
  int layers = 0;
  int width = 0;
  std::vector<HeadShape> attention;
  int vocab = 0;
  int context = 0;  // The model's own limit.
  int64_t parameters = 0;
  size_t weight_bytes = 0;  // As the files store them, or as --quantize leaves them.
  size_t cache_bytes_per_token = 0;
  // What each sequence has on top of that.
  size_t window_bytes = 0;
  size_t state_bytes = 0;
};

// Checks the model's settings and shapes as load_model() does, without loading it.
ModelSummary summarise_model(const ModelFiles& files, const RunnerOptions& options = {});

struct LoadedModel {
  std::unique_ptr<Runner> runner;
  ModelSummary summary;
  DeviceInfo device;
  std::vector<std::string> description;  // Lines for the start-up log.
};

// `files` is not needed afterwards. A model that is unsupported or too large is refused with a
// std::runtime_error of one line.
LoadedModel load_model(const ModelFiles& files, const RunnerOptions& options = {});
// The same on a device that is already open, which takes the place of the options that name one.
LoadedModel load_model(const ModelFiles& files, std::unique_ptr<Device> device,
                       const RunnerOptions& options);

}  // namespace tessera
