// A table too large for a device. It stays in its mapped file, and the runner gathers the few rows
// that each token needs. WeightSet::host_table() makes one, and Step::host_rows() reads it.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kernels/device/types.h"
#include "kernels/quant/tensor_type.h"
#include "weights/file.h"

namespace tessera {

inline constexpr Token kBeforeStart = -1;

// Which rows a token reads.
struct RowRule {
  int rows = 0;    // For each token.
  int tokens = 1;  // How many tokens the rows depend on: this one, and those just before it.
  // recent[i] lies i places before the token, or is kBeforeStart. Every row must be in the table.
  std::function<void(std::span<const Token> recent, std::span<int64_t> rows)> find;
};

class HostTable {
 public:
  // The parts are stacked, and have the same width. Their bytes lie in `files`.
  HostTable(int layer, std::vector<HostMatrix> parts, RowRule rule, std::vector<MappedFile> files);

  int layer() const { return layer_; }
  const RowRule& rule() const { return rule_; }
  int64_t rows() const { return starts_.back(); }
  int cols() const { return parts_.front().cols; }
  int gathered_cols() const { return rule_.rows * cols(); }  // A token's rows, side by side.
  size_t bytes() const;

  // Starts to read the rows from the disk, all at once, unless they are in the page cache.
  void prefetch(std::span<const int64_t> rows) const;
  void decode(std::span<const int64_t> rows, float* out) const;
  // Throws if the rows decoded so far may not be those of the model that was loaded.
  void require_unchanged() const;

 private:
  HostMatrix row(int64_t index) const;

  int layer_;
  std::vector<HostMatrix> parts_;
  std::vector<int64_t> starts_;  // Of each part, and then the end.
  RowRule rule_;
  std::vector<MappedFile> files_;
};

}  // namespace tessera
