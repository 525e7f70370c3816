#include "kernels/moe/ops.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace tessera {

ExpertShape shape_of(std::span<const HostExpert> experts, int used) {
  const auto count = static_cast<int>(experts.size());
  if (count > kMostExperts || used < 1 || used > std::min(count, kMostUsedExperts))
    throw std::runtime_error(fmt::format("cannot use {} of {} experts; the limits are {} and {}",
                                         used, count, kMostUsedExperts, kMostExperts));
  const HostExpert& first = experts.front();
  const ExpertShape shape{count, used, first.gate.cols, first.gate.rows};
  const auto is = [](const HostMatrix& matrix, TensorType type, int rows, int cols) {
    return matrix.type == type && matrix.rows == rows && matrix.cols == cols;
  };
  for (const HostExpert& expert : experts)
    if (!is(expert.gate, first.gate.type, shape.hidden, shape.width) ||
        !is(expert.up, first.up.type, shape.hidden, shape.width) ||
        !is(expert.down, first.down.type, shape.width, shape.hidden))
      throw std::runtime_error("the experts of a layer differ in shape or type");
  return shape;
}

ExpertShape covering(const ExpertShape& a, const ExpertShape& b) {
  return {std::max(a.count, b.count), std::max(a.used, b.used), std::max(a.width, b.width),
          std::max(a.hidden, b.hidden)};
}

}  // namespace tessera
