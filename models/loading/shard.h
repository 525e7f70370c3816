// One rank's part of every layer, under tensor parallelism. A family is read once for each rank,
// and keeps the heads, FFN columns and experts that its Shard names.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kernels/device/types.h"
#include "kernels/quant/tensor_type.h"

namespace tessera {

// A run of a GEMM's input or output columns. The latter are rows of its matrix.
struct Columns {
  int first = 0;
  int count = 0;

  Slice of(Tensor x) const { return columns(x, first, count); }
  Columns times(int size) const { return {first * size, count * size}; }
  Columns after(int offset) const { return {first + offset, count}; }
};

struct HeadShard {
  HeadShape whole, own;
  Columns queries, keys;  // Of q's columns, and of k's or v's.
};

class Shard {
 public:
  Shard() = default;  // The whole model.
  Shard(int rank, std::vector<double> shares) : rank_(rank), shares_(std::move(shares)) {}

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(shares_.size()); }

  // Where each rank's part of `count` begins, at multiples of `unit`, and then `count`. Empty if
  // there are too few units, or only one rank.
  std::vector<int> cuts(int count, int unit) const;
  Columns part_or_all(int count, int unit) const;
  // Its part of `count` things that are `width` columns each. Throws, naming `what` they are, if
  // some rank would get none.
  Columns part(int count, int width, const char* what) const;
  // If there are more ranks than KV heads, several ranks hold each, and share out its queries.
  HeadShard heads(HeadShape whole) const;

 private:
  int rank_ = 0;
  std::vector<double> shares_ = {1};
};

inline HostMatrix some_rows(const HostMatrix& matrix, int first, int count) {
  return {matrix.type, count, matrix.cols, matrix.data + first * matrix.row_bytes()};
}

// Some of the rows of matrices that lie one below the other.
std::vector<HostMatrix> select_rows(std::span<const HostMatrix> stacked,
                                    std::span<const Columns> runs);
// Some of the rows of an array, which have `width` values each.
std::vector<float> select_rows(std::span<const float> values, std::span<const Columns> runs,
                               int width = 1);
// The bytes of some of a matrix's columns, which must be whole blocks.
std::vector<uint8_t> select_columns(const HostMatrix& matrix, std::span<const Columns> runs);

}  // namespace tessera
