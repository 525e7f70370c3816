#include "models/loading/shard.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

namespace tessera {

std::vector<int> Shard::cuts(int count, int unit) const {
  const int units = count / unit;
  if (ranks() == 1 || units < ranks()) return {};
  const double total = std::reduce(shares_.begin(), shares_.end());
  std::vector<int> all = {0};
  double before = 0;
  for (int rank = 1; rank < ranks(); ++rank) {
    before += shares_[rank - 1];
    const auto wanted = static_cast<int>(std::lround(units * before / total));
    all.push_back(unit * std::clamp(wanted, all.back() / unit + 1, units - (ranks() - rank)));
  }
  all.push_back(count);
  return all;
}

Columns Shard::part_or_all(int count, int unit) const {
  const std::vector<int> all = cuts(count, unit);
  return all.empty() ? Columns{0, count} : Columns{all[rank_], all[rank_ + 1] - all[rank_]};
}

// The matrices' types are not known yet, so the cuts suit the largest block if they can.
Columns Shard::part(int count, int width, const char* what) const {
  constexpr int kLargestBlock = 256;
  if (count < ranks())
    throw std::runtime_error(fmt::format("{} devices cannot share {} {}; use fewer, or -sm layer",
                                         ranks(), count, what));
  int unit = kLargestBlock / std::gcd(kLargestBlock, width);
  while (count % unit != 0 || count / unit < ranks()) unit /= 2;
  return part_or_all(count, unit);
}

HeadShard Shard::heads(HeadShape whole) const {
  const int group = whole.heads / whole.kv_heads;
  Columns keys, queries;
  if (ranks() <= whole.kv_heads) {
    keys = part(whole.kv_heads, group * whole.size, "KV heads");
    queries = keys.times(group);
  } else {
    keys = {rank_ * whole.kv_heads / ranks(), 1};
    const auto first_with = [&](int head) {
      return (head * ranks() + whole.kv_heads - 1) / whole.kv_heads;
    };
    const int first = first_with(keys.first), end = first_with(keys.first + 1);
    queries = Shard(rank_ - first, {shares_.begin() + first, shares_.begin() + end})
                  .part(group, whole.size, "query heads of one KV head")
                  .after(keys.first * group);
  }
  HeadShape own = whole;
  own.heads = queries.count;
  own.kv_heads = keys.count;
  return {whole, own, queries.times(whole.size), keys.times(whole.size)};
}

std::vector<HostMatrix> select_rows(std::span<const HostMatrix> stacked,
                                    std::span<const Columns> runs) {
  std::vector<HostMatrix> selected;
  int last_end = -1;
  for (const Columns run : runs) {
    for (int start = 0; const HostMatrix& part : stacked) {
      const int first = std::max(run.first, start);
      const int end = std::min(run.first + run.count, start + part.rows);
      if (first < end) {
        if (first == last_end && first > start)
          selected.back().rows += end - first;
        else
          selected.push_back(some_rows(part, first - start, end - first));
        last_end = end;
      }
      start += part.rows;
    }
  }
  return selected;
}

std::vector<float> select_rows(std::span<const float> values, std::span<const Columns> runs,
                               int width) {
  std::vector<float> selected;
  for (const Columns run : runs) {
    const auto own = values.subspan(run.times(width).first, run.times(width).count);
    selected.insert(selected.end(), own.begin(), own.end());
  }
  return selected;
}

std::vector<uint8_t> select_columns(const HostMatrix& matrix, std::span<const Columns> runs) {
  const auto bytes_of = [&](int cols) { return HostMatrix{matrix.type, 1, cols}.bytes(); };
  std::vector<uint8_t> selected;
  selected.reserve(matrix.bytes());
  for (int row = 0; row < matrix.rows; ++row)
    for (const Columns run : runs) {
      const uint8_t* first = matrix.data + row * matrix.row_bytes() + bytes_of(run.first);
      selected.insert(selected.end(), first, first + bytes_of(run.count));
    }
  return selected;
}

}  // namespace tessera
