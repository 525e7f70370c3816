// Which AMD cards there are, and which kernels each can run.
#include <fmt/format.h>

#include <algorithm>
#include <string_view>

#include "kernels/device/gpu/unified_memory.h"
#include "kernels/device/gpu_backend.h"
#include "kernels/device/hip/kernels.h"
#include "kernels/norm/gpu/rowwise.h"

namespace tessera::gpu {
namespace {

// The targets for which builtins.cuh has instructions.
constexpr std::string_view kRdna3[] = {"gfx1100", "gfx1101", "gfx1102", "gfx1103",
                                       "gfx1150", "gfx1151", "gfx1152", "gfx1153"};
constexpr std::string_view kRdna4[] = {"gfx1200", "gfx1201"};

std::string sysfs_folder(const hipDeviceProp_t& card) {
  return fmt::format("/sys/bus/pci/devices/{:04x}:{:02x}:{:02x}.0", card.pciDomainID, card.pciBusID,
                     card.pciDeviceID);
}

}  // namespace

std::string backend_name() { return "hip"; }

Census census() {
  int count = 0;
  const hipError_t status = hipGetDeviceCount(&count);
  if (status == hipSuccess && count > 0) return {count, ""};
  if (status == hipSuccess || status == hipErrorNoDevice)
    return {0, "HIP sees no AMD card through /dev/kfd"};
  return {0, hipGetErrorString(status)};
}

Card describe_card(int index) {
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, index), "reading the card's properties");
  int runtime = 0;
  check(hipRuntimeGetVersion(&runtime), "reading HIP's version");
  const std::string_view features = properties.gcnArchName;  // "gfx90a:sramecc+:xnack-"
  const std::string_view target = features.substr(0, features.find(':'));
  Card card{.description = fmt::format("{} ({}, HIP {}.{})", properties.name, target,
                                       runtime / 10'000'000, runtime / 100'000 % 100),
            .multiprocessors = properties.multiProcessorCount,
            .rated_bandwidth = 1e3 * properties.memoryClockRate * properties.memoryBusWidth,
            .shares_host_memory =
                properties.integrated != 0 && draws_on_host_memory(sysfs_folder(properties))};
  check(hipSetDevice(index), "selecting the device");
  if (!current_code_version()) return card;
  if (std::ranges::count(kRdna3, target) > 0) card.kernel_sets.push_back(rdna3_kernels());
  if (std::ranges::count(kRdna4, target) > 0) card.kernel_sets.push_back(rdna4_kernels());
  card.kernel_sets.emplace_back();
  return card;
}

}  // namespace tessera::gpu
