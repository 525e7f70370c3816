// What each collective sends and does with what it receives, for every back end.
#pragma once

#include "kernels/collective/ops.h"

namespace tessera {

struct Reduction {
  AllReduceOp op;

  constexpr int words() const { return op.out.rows * op.out.cols; }
  constexpr float own(int word) const { return op.term.data[word]; }
  // What take() adds to. It is read ahead, while the other ranks' words are on their way.
  constexpr float base(int word) const { return op.write == Write::kAdd ? op.out.data[word] : 0; }
  // Called for each rank in order. `sum` starts at zero.
  constexpr void take(int word, int rank, int ranks, float value, float base, float& sum) const {
    sum += value;
    if (rank + 1 == ranks) op.out.data[word] = base + sum;
  }
};

// Every rank sends rows as wide as the widest part.
struct Gathering {
  AllGatherOp op;
  int width = op.widest();

  constexpr int words() const { return op.out.rows * width; }
  constexpr float own(int word) const {
    const int row = word / width, col = word % width;
    return col < op.part.cols ? op.part.data[row * op.part.cols + col] : 0;
  }
  static constexpr float base(int /*word*/) { return 0; }
  constexpr void take(int word, int rank, int /*ranks*/, float value, float /*base*/,
                      float& /*sum*/) const {
    const int row = word / width, col = op.cuts[rank] + word % width;
    if (col < op.cuts[rank + 1]) op.out.data[row * op.out.cols + col] = value;
  }
};

}  // namespace tessera
