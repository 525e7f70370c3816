// Lists as anybody might write them, through the preparation pass and attention.
//
// Every row of the cache that no clean list names holds NaN.
#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "tests/kernels/attention/attention_oracle.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {

// A list of blocks for a token that sees `whole` of them. By `kind` % 5 it is complete and rises,
// is complete and shuffled, is partial, is empty, or has entries several times.
std::vector<int32_t> random_list(Random& random, int kind, int width, int whole);

// What ListKeysOp has to make of it, for the last of `length` tokens.
std::vector<int32_t> cleaned(std::span<const int32_t> blocks, int ratio, int length);

class ListedAttention {
 public:
  static constexpr double kMaxError = 1e-6;

  // The rows of the step take the kinds of list in turn.
  ListedAttention(HeadShape shape, const std::vector<Chunk>& chunks, int width,
                  CacheTypes types = {});

  std::vector<float> run(Target& target) const;
  // The worst token's normalised mean squared error, against float64.
  double error(std::span<const float> got) const;
  void check(Target& target, const std::string& kernel) const;
  void check(Where where = Where::kEverywhere) const;  // In each phase.

 private:
  struct Entry {
    std::vector<float> key, value;
  };
  struct Row {
    size_t span;
    std::vector<int32_t> keys;
  };

  int cols() const { return shape_.heads * shape_.size; }
  float scale() const;
  void fill_slot(size_t slot);
  void solve();

  HeadShape shape_;
  int width_;
  CacheTypes types_;
  Random random_;
  Paging paging_;
  CacheImage keys_, values_;
  std::unordered_map<size_t, Entry> entries_;
  std::vector<Row> rows_;
  std::vector<int32_t> lists_;
  std::vector<float> queries_;
  std::vector<Expected> expected_;
};

}  // namespace tessera::test
