#include "models/layers/host_table.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace tessera {
namespace {

// Only advice, so a failure changes nothing but the speed.
void advise(const HostMatrix& rows, int advice) {
  static const auto kPageBytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = reinterpret_cast<uintptr_t>(rows.data) % kPageBytes;
  madvise(const_cast<uint8_t*>(rows.data) - lead, lead + rows.bytes(), advice);
}

}  // namespace

HostTable::HostTable(int layer, std::vector<HostMatrix> parts, RowRule rule,
                     std::vector<MappedFile> files)
    : layer_(layer),
      parts_(std::move(parts)),
      starts_{0},
      rule_(std::move(rule)),
      files_(std::move(files)) {
  for (const HostMatrix& part : parts_) {
    starts_.push_back(starts_.back() + part.rows);
    advise(part, MADV_RANDOM);
  }
}

size_t HostTable::bytes() const {
  size_t total = 0;
  for (const HostMatrix& part : parts_) total += part.bytes();
  return total;
}

HostMatrix HostTable::row(int64_t index) const {
  const auto found = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  const HostMatrix& part = parts_[found];
  return {part.type, 1, part.cols, part.data + (index - starts_[found]) * part.row_bytes()};
}

void HostTable::prefetch(std::span<const int64_t> rows) const {
  for (const int64_t index : rows) advise(row(index), MADV_WILLNEED);
}

void HostTable::decode(std::span<const int64_t> rows, float* out) const {
  for (const int64_t index : rows) __builtin_prefetch(row(index).data);
  for (size_t i = 0; i < rows.size(); ++i) decode_row(row(rows[i]), 0, out + i * cols());
}

void HostTable::require_unchanged() const {
  for (const MappedFile& file : files_) file.require_unchanged();
}

}  // namespace tessera
