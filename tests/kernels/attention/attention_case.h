// One step of attention on random inputs, checked on every target.
//
// Every page that the step cannot see, every slot past a sequence's length and every row that no
// token selects holds NaN: in a Q8_0 array, as its scales. Entries of page tables and of lists that
// must not be used lead far outside the cache.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tests/kernels/attention/attention_oracle.h"
#include "tests/kernels/inputs.h"

namespace tessera::test {

struct Selection {
  int ratio = 1;
  int capacity = 0;         // 0: there are no lists, and a token takes all that it can see.
  std::vector<int> counts;  // For each token in turn, as far as it can see that many.
};

struct AttentionSetup {
  CacheTypes types;
  float sharpness = 2;  // The scale, times the root of the head size.
  // Inputs lie within +-1, and if this is not 0, no output may be off by more than it.
  std::optional<double> largest_error;
  bool values_are_keys = false;
  bool sinks = false;
  bool inverse_rope = false;
  std::optional<Selection> selection;
  std::vector<ImageRange> images;  // Bidirectional, in the first chunk's sequence.
  bool replayed = false;           // From a graph captured on a step at other positions.
};

class Attention {
 public:
  Attention(HeadShape shape, const std::vector<Chunk>& chunks, AttentionSetup setup = {});

  // Makes the keys and values from `row` on NaN. Tiles of queries well before it must not notice.
  Attention& spoil_from(size_t row);
  void check(Where where = Where::kEverywhere) const;

 private:
  struct Row {
    size_t span;
    int position;
    std::vector<int32_t> selected;
  };

  // A cache as the oracle reads it after the step, and as a device finds it before.
  struct Cache {
    Cache(CacheTypes types, int head_size, size_t elements);

    std::vector<float> keys, values;
    CacheImage past_keys, past_values;
  };

  int group() const { return shape_.heads / shape_.kv_heads; }
  int q_cols() const { return shape_.heads * shape_.size; }
  int qkv_cols() const;
  bool reads_pages() const { return !setup_.selection || shape_.window > 0; }
  int skipped_tokens(const Chunk& chunk) const;
  std::vector<Chunk> live_chunks() const;
  size_t slot(size_t span, int position, int kv_head) const;
  size_t selected_slot(size_t span, int row, int kv_head) const;
  SeenKey key_at(const Cache& cache, size_t slot) const;

  float draw();
  void add_span(size_t span);
  void add_token(size_t span, int position);
  void fill_slot(Cache& cache, size_t slot, const float* query);
  void select(Row& row);
  std::string name() const;

  std::vector<Expected> solve() const;
  Query query_of(size_t row, int head) const;
  void run(Target& target, const std::vector<Expected>& expected) const;
  void capture(Target& target, Batch& batch, uint64_t key, const std::function<void()>& ops) const;
  bool runs_in(Phase phase, const Promise& promise) const;
  std::string promised(const Promise& promise, Phase phase) const;
  void check_plan(Target& target, TileCounts counts) const;

  HeadShape shape_;
  std::vector<Chunk> chunks_;
  AttentionSetup setup_;
  size_t size_;
  Random random_;
  Paging live_;      // Of the dense cache, from the first page that each chunk sees.
  Paging appended_;  // Of the selected rows.
  Cache dense_, compressed_;
  std::vector<std::vector<int32_t>> tables_;
  std::vector<BatchSpan> spans_;
  std::vector<Row> rows_;
  std::vector<float> qkv_, sinks_, cos_sin_;
  std::vector<int32_t> lists_, counts_;
  size_t checked_rows_ = 0;
};

}  // namespace tessera::test
