// Chooses a placement: a function of the model's sizes, the options and the devices' memory and
// speed.
#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/memory/footprint.h"

namespace tessera {

// The flags ask for a placement that is impossible, however much memory there is.
class FlagError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Memory and speed are queried only when needed, since that opens a real device.
struct Machine {
  std::vector<std::string> devices;  // As device_names().
  std::function<size_t(const std::string&)> free_memory;
  std::function<double(const std::string&)> speed;  // Relative memory bandwidth.
  std::function<bool(const std::string&)> is_integrated = [](const auto&) { return false; };
};

// The rough ratio of a GPU's memory bandwidth to a desktop CPU's.
inline constexpr double kGpuOverCpu = 16;

// A model that is split or offloaded keeps VRAM for so long a KV cache, if it can.
inline constexpr int kAmplePoolTokens = 16384;

// [layer][expert]: how often it was chosen. A layer may have no counts.
using RoutingCounts = std::vector<std::vector<float>>;

// Throws, with one line for a user, if the options cannot be met or the model fits nowhere.
Placement plan_placement(const Footprint& model, const RunnerOptions& options,
                         const Machine& machine, const RoutingCounts& counts = {});

// As -mg asks. With -ts, whose shares are in the devices' own order, it has no effect.
void put_main_gpu_first(std::vector<std::string>& devices, const RunnerOptions& options);

// A line for each device.
std::vector<std::string> describe_placement(const Footprint& model, const Placement& placement);

// The items of a list such as "cuda:0,cpu".
std::vector<std::string> split_list(const std::string& list);

}  // namespace tessera
