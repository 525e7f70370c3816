// Puts a model on its devices, and gives the runner that drives it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kernels/device/device.h"
#include "models/layers/rope_flags.h"
#include "models/step/cache_memory.h"
#include "runtime/runner.h"
#include "runtime/speculative/options.h"
#include "runtime/vision/image_encoder.h"
#include "weights/model_files.h"

namespace tessera {

enum class SplitMode : uint8_t { kAuto, kNone, kLayer, kExpert, kTensor };

struct VisionOptions {
  const ModelFiles* files = nullptr;  // As read_vision_model() takes them. Null: text alone.
  ImageTokenLimits tokens;
  bool on_cpu = false;  // --no-mmproj-offload
  bool named = true;    // False: it came with the model, and leaves the VRAM to it if need be.

  // Set by load_model().
  int bidirectional_tokens = 0;  // As in RunnerLimits.
  size_t reserved_bytes = 0;     // What the encoder has yet to take on the first device.
};

// A zero, or an empty device, asks for the default.
struct RunnerOptions {
  std::string device;  // --device: one, or several with commas. By default, what the model needs.
  std::string kernels = "auto";
  int threads = 0;                          // -t
  int pool_tokens = 0;                      // -c
  int slots = 0;                            // -np
  int step_tokens = 0;                      // -ub
  TensorType key_type = TensorType::F16;    // -ctk
  TensorType value_type = TensorType::F16;  // -ctv
  std::optional<TensorType> quantise;       // --quantize: Q8_0 or Q4_0
  std::optional<int> checkpoints_per_slot;  // --ctx-checkpoints
  int checkpoint_mib = 0;                   // --checkpoint-memory
  int min_checkpoints = 0;  // The fewest checkpoints that memory must be set aside for.
  RopeFlags rope;
  PoolerFlags pooler;
  SpeculationOptions speculation;
  VisionOptions vision;
  bool warm_up = true;                // False: --no-warmup
  bool prompts_reuse_replies = true;  // False: --kernels invariant
  bool pad_on_cpu = false;            // True, for tests: decode passes are padded as on GPUs.
  bool early_exit = true;             // False, for tests: every row passes through every layer.

  SplitMode split = SplitMode::kAuto;  // -sm
  std::vector<double> shares;          // -ts
  int tensor_parallel = 0;             // --tensor-parallel-size
  int main_gpu = 0;                    // -mg
  std::optional<int> gpu_layers;       // -ngl
  int cpu_expert_layers = 0;           // --n-cpu-moe
  std::set<int> overridden_experts;    // -ot: further such layers.
  std::string routing_counts;          // --routing-counts
  bool staged_copies = false;          // --no-peer-copy
  bool time_stages = false;            // Fill in StepResult::stages.
  bool may_sleep = false;              // Fill in LoadedModel::sleeper.
  bool shares_devices = false;         // With other models, for which the KV cache leaves room.

  std::vector<size_t> gpu_memory;     // --gpu-memory: for each GPU; the last also for any further.
  double gpu_memory_share = 0;        // --gpu-memory-utilization
  std::optional<int> fit_target_mib;  // --fit-target
  int fit_tokens = 4096;              // --fit-ctx
  bool fit = true;                    // False: --fit off
  bool unified_memory = false;        // Set by load_model(), if a GPU's memory is the host's.

  bool experts_on_host(int layer) const {
    return layer < cpu_expert_layers || overridden_experts.contains(layer);
  }
  MemoryCap cap_of(size_t gpu) const {
    return {gpu_memory.empty() ? 0 : gpu_memory[std::min(gpu, gpu_memory.size() - 1)],
            gpu_memory_share};
  }
  // The VRAM that defaults leave to other programs. With a cap, the user has said how much.
  size_t spared_vram() const {
    const bool capped = !gpu_memory.empty() || gpu_memory_share > 0;
    return static_cast<size_t>(fit ? fit_target_mib.value_or(capped ? 0 : 1024) : 0) << 20;
  }
  CacheTypes cache_types() const { return {key_type, value_type}; }
};

struct ModelSummary {
  std::string family;
  int layers = 0;
  int hidden_size = 0;
  std::vector<HeadShape> attention;
  int vocab = 0;
  int context = 0;  // The model's own limit.
  Pooler pooler;
  int64_t parameters = 0;
  size_t weight_bytes = 0;  // As the files store them, or as --quantize leaves them.
  size_t cache_bytes_per_token = 0;
  // What each sequence takes besides, for sliding windows and recurrent state.
  size_t window_bytes = 0;
  size_t state_bytes = 0;
};

// Checks the model's settings and shapes as load_model() does, without loading it.
ModelSummary summarise_model(const ModelFiles& files, const RunnerOptions& options = {});

// The same checks, as far as they can go before the weights are downloaded.
void check_settings(const ModelFiles& files, const RopeFlags& rope);

struct LoadedModel {
  std::unique_ptr<Runner> runner;
  std::shared_ptr<ImageEncoder> images;  // Null if the model sees none.
  bool images_on_cpu = false;            // As VisionOptions::on_cpu, or for want of VRAM.
  Sleeper* sleeper = nullptr;  // The runner's. Only a model that is all on one device has one.
  ModelSummary summary;
  std::vector<DeviceInfo> devices;
  std::vector<std::string> description;  // Lines for the start-up log.
};

// `files` is not needed afterwards. A model that is unsupported or too large is refused with a
// std::runtime_error of one line.
LoadedModel load_model(const ModelFiles& files, const RunnerOptions& options = {});
// The same on devices that are already open, which take the place of the options that name some.
LoadedModel load_model(const ModelFiles& files, std::vector<std::unique_ptr<Device>> devices,
                       const RunnerOptions& options);

// Where load_model() would put the model, in lines for a user, given the free bytes on each of some
// identical GPUs and on the host. Throws as load_model() would.
std::vector<std::string> preview_placement(const ModelFiles& files, const RunnerOptions& options,
                                           const std::vector<size_t>& gpu_memory,
                                           std::optional<size_t> host_memory);

}  // namespace tessera
