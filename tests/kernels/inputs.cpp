#include "tests/kernels/inputs.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/quant/half.h"

namespace tessera::test {
namespace {

constexpr float kWeight = 0.05F;

// Where a block keeps its f16 scales, and how large a weight is for d = 1.
struct Scales {
  TensorType type;
  int d_at;
  float spread;
  int min_at = -1;
  float min_over_d = 0;  // What centres the weights.
};

constexpr Scales kScales[] = {
    {TensorType::Q2_0, 0, 1.2F},
    {TensorType::Q4_0, 0, 5},
    {TensorType::Q4_1, 0, 5, 2, -7.5F},
    {TensorType::Q5_0, 0, 9},
    {TensorType::Q5_1, 0, 9, 2, -15.5F},
    {TensorType::Q8_0, 0, 74},
    {TensorType::Q2_K, 80, 15, 82, 1.5F},
    {TensorType::Q3_K, 108, 43},
    {TensorType::Q4_K, 0, 250, 2, 7.5F},
    {TensorType::Q5_K, 0, 500, 2, 15.5F},
    {TensorType::Q6_K, 208, 1400},
    {TensorType::IQ2_XXS, 0, 50},
    {TensorType::IQ2_XS, 0, 55},
    {TensorType::IQ2_S, 0, 60},
    {TensorType::IQ1_S, 0, 8},
    {TensorType::IQ3_XXS, 0, 150},
    {TensorType::IQ3_S, 0, 140},
    {TensorType::IQ4_NL, 0, 68},
    {TensorType::IQ4_XS, 0, 1250},
};

template <class T>
void put(uint8_t* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// From `least` on, over a little more than one binade. Bytes below 8 are subnormal.
void set_fp8_scales(Random& random, uint8_t* scales, int count, int least) {
  for (int i = 0; i < count; ++i) scales[i] = least + random.below(12);
}

void set_iq1_m_scale(uint8_t* block, float d) {
  for (int i = 0; i < 4; ++i)
    block[49 + 2 * i] = (block[49 + 2 * i] & 15) | (float_to_f16(d) >> (4 * i) & 15) << 4;
}

void set_scales(Random& random, TensorType type, uint8_t* block) {
  switch (type) {
    case TensorType::F32: put(block, kWeight * random.normal()); return;
    case TensorType::F16: put(block, float_to_f16(kWeight * random.normal())); return;
    case TensorType::BF16: put(block, float_to_bf16(kWeight * random.normal())); return;
    case TensorType::IQ1_M:
      set_iq1_m_scale(block, kWeight / 8 * random.between(0.5F, 1.5F));
      return;
    case TensorType::MXFP4: block[0] = 120 + random.below(3); return;
    case TensorType::ROCmFP2: set_fp8_scales(random, block + 8, 2, 24); return;
    case TensorType::ROCmFP3: set_fp8_scales(random, block + 12, 2, 16); return;
    case TensorType::ROCmFP4: set_fp8_scales(random, block + 16, 2, 4); return;
    case TensorType::FP4_FAST: set_fp8_scales(random, block + 16, 1, 4); return;
    default: break;
  }
  const Scales& scales = *std::ranges::find(kScales, type, &Scales::type);
  const float d = kWeight / scales.spread * random.between(0.5F, 1.5F);
  put(block + scales.d_at, float_to_f16(scales.min_at < 0 && random.below(2) == 0 ? -d : d));
  if (scales.min_at >= 0)
    put(block + scales.min_at, float_to_f16(d * scales.min_over_d * random.between(0.8F, 1.2F)));
}

}  // namespace

// The sum of four uniform numbers is near enough, and quick.
float Random::normal() {
  const uint64_t word = bits();
  const uint64_t sum =
      (word & 0xffff) + (word >> 16 & 0xffff) + (word >> 32 & 0xffff) + (word >> 48);
  return (static_cast<float>(sum) * 0x1p-16F - 2) * 1.7320508F;
}

std::vector<float> Random::normals(size_t count, float deviation) {
  std::vector<float> values(count);
  for (float& value : values) value = deviation * normal();
  return values;
}

std::vector<int32_t> Random::permutation(int count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  std::ranges::shuffle(values, engine_);
  return values;
}

std::vector<float> Random::activations(int rows, int cols) {
  std::vector<float> values = normals(static_cast<size_t>(rows) * cols);
  float row_scale = 1;
  float group_scale = 1;
  for (float* value = values.data(); rows > 0; --rows) {
    row_scale = std::exp2(between(-3, 3));
    for (int col = 0; col < cols; ++col) {
      if (col % 32 == 0) group_scale = between(0.5F, 1.5F);
      *value++ *= row_scale * group_scale;
    }
  }
  return values;
}

RandomMatrix::RandomMatrix(Random& random, TensorType type, int rows, int cols)
    : type_(type), rows_(rows), cols_(cols) {
  const size_t size = host().bytes();
  const size_t block_bytes = traits_of(type).block_bytes;
  bytes_.resize(size + sizeof(uint64_t));
  for (size_t at = 0; at < size; at += sizeof(uint64_t)) put(&bytes_[at], random.bits());
  bytes_.resize(size);
  for (size_t at = 0; at < size; at += block_bytes) set_scales(random, type, &bytes_[at]);
}

Paging::Paging(Random& random, HeadShape shape, const std::vector<Chunk>& chunks) : shape_(shape) {
  for (const Chunk& chunk : chunks) {
    pages += pages_for(chunk.end());
    limits = {limits.rows + chunk.tokens, limits.spans + 1, std::max(limits.context, chunk.end())};
  }
  limits.decode_rows = std::min(limits.rows, 320);
  pages += 3 + pages / 4;
  order_ = random.permutation(pages);
  // Page 0 is unused: it is where a padded page table would lead.
  std::swap(*std::ranges::find(order_, 0), order_.back());
  std::span<const int32_t> left = order_;
  for (const Chunk& chunk : chunks) {
    spans.push_back({chunk.position, chunk.tokens, left.first(pages_for(chunk.end()))});
    left = left.subspan(pages_for(chunk.end()));
  }
}

size_t Paging::cache_elements() const {
  return static_cast<size_t>(pages) * shape_.kv_heads * kPageTokens * shape_.size;
}

size_t Paging::slot(size_t span, int position, int kv_head) const {
  const size_t page = spans[span].pages[position / kPageTokens];
  return ((page * shape_.kv_heads + kv_head) * kPageTokens + position % kPageTokens) * shape_.size;
}

}  // namespace tessera::test
