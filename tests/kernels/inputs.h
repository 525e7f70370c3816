// Seeded random inputs.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "kernels/device/types.h"
#include "kernels/quant/tensor_type.h"

namespace tessera::test {

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t bits() { return engine_(); }
  int below(int limit) { return static_cast<int>(bits() % limit); }
  float between(float low, float high) {
    return low + (high - low) * static_cast<float>(bits() >> 40) * 0x1p-24F;
  }
  float normal();
  std::vector<float> normals(size_t count, float deviation = 1);
  std::vector<int32_t> permutation(int count);

  // Rows, and groups of 32 within them, differ in scale, so that a misplaced scale shows.
  std::vector<float> activations(int rows, int cols);

 private:
  std::mt19937_64 engine_;
};

// Random bits in every field of the format, with scales that give weights of about 0.05.
class RandomMatrix {
 public:
  RandomMatrix(Random& random, TensorType type, int rows, int cols);

  HostMatrix host() const { return {type_, rows_, cols_, bytes_.data()}; }

 private:
  TensorType type_;
  int rows_, cols_;
  std::vector<uint8_t> bytes_;
};

// The new tokens of one sequence.
struct Chunk {
  int position;
  int tokens;

  int end() const { return position + tokens; }
};

// Sequences on shuffled pages of a pool that has unused ones too.
class Paging {
 public:
  Paging(Random& random, HeadShape shape, const std::vector<Chunk>& chunks);
  Paging(const Paging&) = delete;
  Paging& operator=(const Paging&) = delete;

  size_t cache_elements() const;
  // Where a head starts in KvLayer's arrays.
  size_t slot(size_t span, int position, int kv_head) const;

  std::vector<BatchSpan> spans;
  BatchLimits limits;
  int pages = 0;

 private:
  HeadShape shape_;
  std::vector<int32_t> order_;
};

}  // namespace tessera::test
