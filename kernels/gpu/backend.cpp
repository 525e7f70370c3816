#include "kernels/gpu/backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/gpu/gpu_device.h"
#include "kernels/gpu/self_check.h"

namespace tessera::gpu {

std::vector<std::string> kernel_sets(int index) {
  const Card card = describe_card(index);
  if (card.kernel_sets.empty())
    throw std::runtime_error(fmt::format("this build has no kernels for {}", card.description));
  std::vector<std::string> names;
  names.reserve(card.kernel_sets.size());
  for (const KernelSet& set : card.kernel_sets) names.push_back(set.name);
  return names;
}

std::unique_ptr<Device> open_device(int index, const DeviceOptions& options) {
  const Card card = describe_card(index);
  const KernelSet& kernels =
      *std::ranges::find(card.kernel_sets, options.kernels, &KernelSet::name);
  auto device = std::make_unique<GpuDevice>(index, card, kernels, options.trace);
  self_check(*device, kernels);
  return device;
}

}  // namespace tessera::gpu
