// The numbers of rows for which a decode pass has a graph. A pass between two is padded.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/runner.h"

namespace tessera {

struct Buckets {
  // Of passes whose spans have one token each, or of those in which some have drafts.
  Buckets(const RunnerLimits& limits, bool with_drafts)
      : drafts(with_drafts),
        most(!drafts                 ? limits.slots
             : limits.max_drafts > 0 ? limits.verify_rows()
                                     : 0) {}

  // The smallest that holds `rows`. A lone sequence's drafts get finer ones, since an idle row
  // costs it more, above all in an MoE.
  int holding(int rows) const {
    const int coarse = rows <= 8 ? 1 : rows <= 64 ? 8 : 16;
    const int multiple = drafts && rows <= 32 ? std::min(coarse, rows <= 16 ? 2 : 4) : coarse;
    return std::min((rows + multiple - 1) / multiple * multiple, most);
  }

  std::vector<int> all() const {
    std::vector<int> buckets;
    for (int rows = drafts ? 1 : 0; rows < most;) buckets.push_back(rows = holding(rows + 1));
    return buckets;
  }

  // If a CPU has part of the model, larger buckets have no graph: capturing it would take long.
  int most_offloaded() const { return drafts ? 8 : 32; }

  bool drafts;
  int most;
};

inline bool needs_padding(const RunnerLimits& limits) {
  return std::ssize(Buckets(limits, false).all()) < limits.slots ||
         (limits.max_drafts > 0 &&
          std::ssize(Buckets(limits, true).all()) + 1 < limits.verify_rows());
}

}  // namespace tessera
