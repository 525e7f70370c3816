#include "kernels/device/device.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/device/cpu/cpu_device.h"
#include "kernels/device/gpu_backend.h"

namespace tessera {
namespace {

std::string gpu_name(int index) { return fmt::format("{}:{}", gpu::backend_name(), index); }

int gpu_index(const std::string& name) {
  const gpu::Census census = gpu::census();
  for (int index = 0; index < census.count; ++index)
    if (name == gpu_name(index)) return index;
  throw std::runtime_error(fmt::format("there is no device '{}'{}; available: {}", name,
                                       census.count == 0 ? " (" + census.why_none + ")" : "",
                                       fmt::join(device_names(), ", ")));
}

}  // namespace

std::vector<std::string> device_names() {
  std::vector<std::string> names;
  const int count = gpu::census().count;
  names.reserve(count + 1);
  for (int index = 0; index < count; ++index) names.push_back(gpu_name(index));
  names.emplace_back("cpu");
  return names;
}

std::vector<std::string> kernel_sets(const std::string& device) {
  return device == "cpu" ? cpu::kernel_sets() : gpu::kernel_sets(gpu_index(device));
}

std::unique_ptr<Device> open_device(const std::string& name, const DeviceOptions& options) {
  const std::vector<std::string> sets = kernel_sets(name);
  DeviceOptions resolved = options;
  if (resolved.kernels == "auto") resolved.kernels = sets.front();
  if (std::ranges::find(sets, resolved.kernels) == sets.end())
    throw std::runtime_error(fmt::format("{} cannot run the kernels '{}'; it has: auto, {}", name,
                                         resolved.kernels, fmt::join(sets, ", ")));
  return name == "cpu" ? cpu::open_device(resolved) : gpu::open_device(gpu_index(name), resolved);
}

}  // namespace tessera
