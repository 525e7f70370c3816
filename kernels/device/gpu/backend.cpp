#include "kernels/device/gpu_backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/selftest/gpu/self_test.h"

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

size_t loaded_bytes(const HostMatrix& shape, int count) {
  constexpr size_t kPageBytes = size_t{2} << 20;  // Only small allocations share a page.
  Segment segment{.rows = shape.rows,
                  .col_tiles = ceil_div(shape.cols, kTileCols),
                  .layout = layout_for(shape.type),
                  .type = shape.type};
  measure(segment);
  const size_t bytes = count * segment.bytes();
  return 2 * bytes > kPageBytes ? round_up(bytes, kPageBytes) : bytes;
}

std::unique_ptr<Device> open_device(int index, const DeviceOptions& options) {
  const Card card = describe_card(index);
  const KernelSet& kernels =
      *std::ranges::find(card.kernel_sets, options.kernels, &KernelSet::name);
  auto device = std::make_unique<GpuDevice>(index, card, kernels, options);
  self_test(*device, kernels);
  return device;
}

}  // namespace tessera::gpu
