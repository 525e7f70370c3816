#include "kernels/device/host.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

namespace tessera::cpu {
namespace {

using std::filesystem::path;

// What follows `key` on the first line that starts with it.
std::string value_in(const path& file, std::string_view key) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);)
    if (line.starts_with(key)) return line.substr(key.size());
  return {};
}

// Empty for a missing file, and for cgroups' ways to say "no limit": "max" and -1.
std::optional<size_t> number_in(const path& file, std::string_view key = "") {
  int64_t number = 0;
  if (std::istringstream(value_in(file, key)) >> number && number >= 0) return number;
  return std::nullopt;
}

// The folders of this process's cgroups and of their ancestors, whose limits all apply.
std::vector<path> cgroups(const path& root) {
  std::vector<path> folders;
  std::ifstream in(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;  // Empty in version 2.
  std::string group;
  while (std::getline(in, id, ':') && std::getline(in, controllers, ':') &&
         std::getline(in, group)) {
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const path& name : path(group).relative_path()) folders.push_back(folders.back() / name);
  }
  return folders;
}

struct MemoryFiles {
  const char *limit, *usage, *active_files, *inactive_files;
};

constexpr MemoryFiles kCgroupVersions[] = {
    {"memory.max", "memory.current", "active_file ", "inactive_file "},
    {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ",
     "total_inactive_file "},
};

std::optional<double> cpu_quota(const path& folder) {
  double quota = 0;
  double period = 0;
  std::istringstream both(value_in(folder / "cpu.max", "") +
                          value_in(folder / "cpu.cfs_quota_us", "") + " " +
                          value_in(folder / "cpu.cfs_period_us", ""));
  if (both >> quota >> period && quota > 0) return quota / period;
  return std::nullopt;
}

size_t minus(size_t a, size_t b) { return a - std::min(a, b); }

}  // namespace

std::string Host::processor() const {
  const std::string name = value_in(root_ / "proc/cpuinfo", "model name\t: ");
  return name.empty() ? "CPU" : name;
}

int Host::cores() const {
  cpu_set_t allowed;
  int count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                  ? CPU_COUNT(&allowed)
                  : static_cast<int>(std::thread::hardware_concurrency());
  for (const path& folder : cgroups(root_))
    if (const auto quota = cpu_quota(folder))
      count = std::min(count, static_cast<int>(std::ceil(*quota)));
  return std::max(count, 1);
}

size_t Host::total_memory() const {
  size_t total = number_in(root_ / "proc/meminfo", "MemTotal:").value_or(0) * 1024;
  for (const path& folder : cgroups(root_))
    for (const MemoryFiles& files : kCgroupVersions)
      total = std::min(total, number_in(folder / files.limit).value_or(total));
  return total;
}

size_t Host::free_memory() const {
  size_t free = number_in(root_ / "proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  for (const path& folder : cgroups(root_)) {
    for (const MemoryFiles& files : kCgroupVersions) {
      const auto limit = number_in(folder / files.limit);
      if (!limit) continue;
      const size_t cached = number_in(folder / "memory.stat", files.active_files).value_or(0) +
                            number_in(folder / "memory.stat", files.inactive_files).value_or(0);
      const size_t used = minus(number_in(folder / files.usage).value_or(0), cached);
      free = std::min(free, minus(*limit, used));
    }
  }
  return free;
}

Buffer allocate_lazily(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED)
    throw std::runtime_error(
        fmt::format("cpu: out of memory: cannot allocate {} MiB", bytes >> 20));
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

Buffer allocate_dense(size_t bytes) {
  Buffer buffer = allocate_lazily(bytes);
  madvise(buffer.get(), bytes, MADV_HUGEPAGE);
  return buffer;
}

}  // namespace tessera::cpu
