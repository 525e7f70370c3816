#include "kernels/offload/host_rates.h"

#include <algorithm>
#include <cmath>

namespace tessera {

double Sparsity::share_used(int rows) const {
  return 1 - std::pow(1 - static_cast<double>(top_k) / count, rows);
}

double Sparsity::rows_of_each(int rows) const {
  return static_cast<double>(rows) * top_k / (count * share_used(rows));
}

double HostRates::link_share(Sparsity sparsity, int rows) const {
  if (link == 0) return 0;
  return link / (link + std::min(cpu_read, cpu_multiply / sparsity.rows_of_each(rows)));
}

int HostRates::min_streamed_rows(Sparsity sparsity, int most) const {
  constexpr double kBreakEven = 0.75;  // Of all the weights' bytes.
  int rows = 1;
  while (rows < most && sparsity.share_used(rows) * link_share(sparsity, rows) < kBreakEven) ++rows;
  return rows;
}

}  // namespace tessera
