// A model's predictions over a text, in the format of llama-perplexity's --kl-divergence-base:
//
//   "_logits_", then as int32: the tokens in a chunk, the vocabulary size, the number of chunks,
//   and all their tokens. Then for each scored token: f32 step, f32 least, and a uint16 code for
//   each token of the vocabulary, padded to an even count. A logprob is least + step * code, and
//   none lies over 16 below the largest.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <vector>

#include "kernels/device/types.h"
#include "weights/file.h"

namespace tessera::cli {

// Chunks that are prefilled separately. The second half of each is scored.
struct Corpus {
  int chunk_tokens = 0;
  std::vector<Token> tokens;

  size_t chunks() const { return tokens.size() / chunk_tokens; }
  int first_scored() const { return chunk_tokens / 2 + 1; }
};

class LogitsWriter {
 public:
  LogitsWriter(std::filesystem::path path, const Corpus& corpus, int vocab);

  void add(std::span<const float> logits);

 private:
  template <class T>
  void write(std::span<T> items);

  std::filesystem::path path_;
  std::ofstream file_;
};

struct Divergence {
  double nats = 0;  // KL(file || logits)
  bool same_top = false;
};

class LogitsReader {
 public:
  // Refuses a file that is not whole, or is for another vocabulary.
  LogitsReader(const std::filesystem::path& path, int vocab);

  const Corpus& corpus() const { return corpus_; }
  Divergence compare_next(std::span<const float> logits);

 private:
  template <class T>
  std::vector<T> read(size_t count);

  MappedFile file_;
  std::span<const uint8_t> unread_;
  Corpus corpus_;
};

}  // namespace tessera::cli
