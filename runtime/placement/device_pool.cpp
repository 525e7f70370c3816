#include "runtime/placement/device_pool.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <utility>

#include "kernels/device/host.h"

namespace tessera {

DevicePool::DevicePool(std::vector<std::unique_ptr<Device>> open, RunnerOptions options,
                       Source source)
    : source_(std::move(source)), options_(std::move(options)), open_(std::move(open)) {
  if (!open_.empty()) options_.device.clear();
  for (const auto& device : open_)
    options_.device += (options_.device.empty() ? "" : ",") + device->info().name;
  names_ = options_.device.empty() ? source_.names() : split_list(options_.device);
  std::ranges::copy_if(names_, std::back_inserter(gpus_),
                       [](const auto& name) { return is_gpu(name); });
  put_main_gpu_first(names_, options_);
  if (!options_.device.empty()) options_.device = fmt::format("{}", fmt::join(names_, ","));
}

Device& DevicePool::first() {
  while (options_.device.empty() && names_.size() > 1 && is_gpu(names_[1]) &&
         free_memory(names_[0]) == 0)
    names_.erase(names_.begin());
  return *find(names_.front());
}

Machine DevicePool::machine() {
  return {names_, [this](const std::string& name) { return free_memory(name); },
          [this](const std::string& name) { return speed(name); },
          [this](const std::string& name) {
            return free_memory(name) > 0 && find(name)->info().shares_host_memory;
          }};
}

std::vector<std::unique_ptr<Device>> DevicePool::take(const Placement& placement) {
  std::vector<std::unique_ptr<Device>> taken;
  taken.reserve(placement.rows.size());
  for (const Placement::Row& row : placement.rows) taken.push_back(std::move(find(row.device)));
  open_.clear();
  return taken;
}

std::unique_ptr<Device>& DevicePool::find(const std::string& name) {
  const auto found = std::ranges::find_if(
      open_, [&](const auto& device) { return device && device->info().name == name; });
  return found != open_.end() ? *found : open_.emplace_back(open(name));
}

// --kernels applies to the devices that have that kernel set. If none has, the first refuses it.
std::unique_ptr<Device> DevicePool::open(const std::string& name) const {
  const auto has_set = [&](const std::string& device) {
    return options_.kernels == "auto" ||
           std::ranges::count(kernel_sets(device), options_.kernels) > 0;
  };
  const bool for_another =
      !has_set(name) && (name != names_.front() ||
                         (!options_.device.empty() && std::ranges::any_of(names_, has_set)));
  const auto cpus = static_cast<int>(std::ranges::count(names_, "cpu"));
  const int threads = options_.threads == 0 && cpus > 1 ? std::max(cpu::Host().cores() / cpus, 1)
                                                        : options_.threads;
  return source_.open(name,
                      {.kernels = for_another ? "auto" : options_.kernels,
                       .threads = threads,
                       .cap = options_.cap_of(std::ranges::find(gpus_, name) - gpus_.begin())});
}

// A device that nobody named, such as a desktop's small GPU, may well be unusable.
size_t DevicePool::free_memory(const std::string& name) {
  if (const auto known = free_.find(name); known != free_.end()) return known->second;
  // Offloaded weights ask for the host's memory, and need no device for it.
  if (!is_gpu(name) && std::ranges::count(names_, name) == 0)
    return free_[name] = cpu::Host().free_memory();
  try {
    const Device& device = *find(name);
    if (options_.device.empty() && gpus_.size() > 1 && device.info().shares_host_memory &&
        device.info().kernels == "scalar")
      throw std::runtime_error("it is built into the processor, and has no fast kernels");
    return free_[name] = device.free_memory();
  } catch (const std::runtime_error& error) {
    if (!options_.device.empty()) throw;
    spdlog::warn("{} is left out: {}", name, error.what());
    return free_[name] = 0;
  }
}

// Rated memory bandwidth. A measurement would vary between starts, and with it the split and the
// logits' last bits.
double DevicePool::speed(const std::string& name) {
  const auto rated = [this](const std::string& gpu) {
    return free_memory(gpu) > 0 ? std::max(find(gpu)->info().rated_bandwidth, 1.0) : 1;
  };
  if (is_gpu(name)) return rated(name);
  const auto gpu =
      std::ranges::find_if(names_, [](const std::string& other) { return is_gpu(other); });
  return gpu != names_.end() ? rated(*gpu) / kGpuOverCpu : 1;
}

}  // namespace tessera
