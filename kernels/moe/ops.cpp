#include "kernels/moe/ops.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace tessera {

ExpertShape shape_of(std::span<const HostExpert> experts, int top_k) {
  const auto count = static_cast<int>(experts.size());
  if (count > kMaxExperts || top_k < 1 || top_k > std::min(count, kMaxTopK))
    throw std::runtime_error(fmt::format("cannot use {} of {} experts; the limits are {} and {}",
                                         top_k, count, kMaxTopK, kMaxExperts));
  const HostExpert& first = experts.front();
  const ExpertShape shape{count, top_k, first.gate.cols, first.down.cols};
  const int rows_each = shape.intermediate_size / (first.is_gated() ? 1 : 2);
  const auto is = [](const HostMatrix& matrix, TensorType type, int rows, int cols) {
    return matrix.type == type && matrix.rows == rows && matrix.cols == cols;
  };
  for (const HostExpert& expert : experts)
    if (!is(expert.gate, first.gate.type, rows_each, shape.hidden_size) ||
        !is(expert.up, first.up.type, rows_each, shape.hidden_size) ||
        !is(expert.down, first.down.type, shape.hidden_size, shape.intermediate_size))
      throw std::runtime_error("the experts of a layer differ in shape or type");
  return shape;
}

ExpertShape covering(const ExpertShape& a, const ExpertShape& b) {
  return {std::max(a.count, b.count), std::max(a.top_k, b.top_k),
          std::max(a.hidden_size, b.hidden_size),
          std::max(a.intermediate_size, b.intermediate_size)};
}

}  // namespace tessera
