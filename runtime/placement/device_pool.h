// This machine's devices, each opened when placement first asks about it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/placement/plan.h"

namespace tessera {

class DevicePool {
 public:
  // The machine's devices, which a test may replace.
  struct Source {
    std::function<std::vector<std::string>()> names;
    std::function<std::unique_ptr<Device>(const std::string&, const DeviceOptions&)> open;
  };

  // If any devices are open already, they take the place of those that `options` name.
  DevicePool(std::vector<std::unique_ptr<Device>> open, RunnerOptions options,
             Source source = {device_names, open_device});

  const RunnerOptions& options() const { return options_; }
  // The first device. Unless devices were named, it skips a GPU that cannot be opened, if there is
  // another.
  Device& first();
  Machine machine();

  // A device for each row of `placement`. The others are closed.
  std::vector<std::unique_ptr<Device>> take(const Placement& placement);
  std::unique_ptr<Device> open(const std::string& name) const;  // A further one.

 private:
  std::unique_ptr<Device>& find(const std::string& name);
  size_t free_memory(const std::string& name);
  double speed(const std::string& name);

  Source source_;
  RunnerOptions options_;
  std::vector<std::string> names_;  // Those that are named, or else all.
  std::vector<std::string> gpus_;   // Of those, also the ones that first() skips.
  std::vector<std::unique_ptr<Device>> open_;
  std::map<std::string, size_t> free_;
};

}  // namespace tessera
