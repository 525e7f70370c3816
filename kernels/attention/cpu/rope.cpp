#include "kernels/attention/cpu/rope.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/quant/quantise.h"

namespace tessera::cpu {
namespace {

// The cosines of a position's angles, then their sines, both times the gain.
void fill_cos_sin(const HeadTransform& transform, RopeIndex index, size_t pairs, float* cos_sin) {
  for (size_t i = 0; i < pairs; ++i) {
    const int position = index.of_pair(static_cast<int>(i), transform.sections);
    const float angle = static_cast<float>(position) * transform.frequencies[i];
    cos_sin[i] = std::cos(angle) * transform.rope_gain;
    cos_sin[pairs + i] = std::sin(angle) * transform.rope_gain;
  }
}

void rotate(const float* cos_sin, size_t pairs, RopePairs pairing, float* head) {
  const size_t step = pairing == RopePairs::kAdjacent ? 2 : 1;
  const size_t partner = pairing == RopePairs::kAdjacent ? 1 : pairs;
  for (size_t i = 0; i < pairs; ++i, head += step) {
    const float a = head[0];
    const float b = head[partner];
    const float cosine = cos_sin[i];
    const float sine = cos_sin[pairs + i];
    head[0] = a * cosine - b * sine;
    head[partner] = a * sine + b * cosine;
  }
}

void hadamard(std::span<float> head) {
  for (size_t step = 1; step < kCacheGroupSize; step *= 2)
    for (size_t first = 0; first < head.size(); first += 2 * step)
      for (size_t i = first; i < first + step; ++i) {
        const float difference = head[i] - head[i + step];
        head[i] += head[i + step];
        head[i + step] = difference;
      }
  for (float& value : head) value *= kHadamardGain;
}

void store_q4_0(std::span<const float> group, CacheBlock block, size_t index) {
  uint8_t encoded[sizeof(uint16_t) + kGroupSize / 2];
  encode_row(TensorType::Q4_0, group, encoded);
  std::memcpy(block.scale(index), encoded, sizeof(uint16_t));
  std::memcpy(block.codes(index), encoded + sizeof(uint16_t), kGroupSize / 2);
}

void store(const KernelSet& kernels, std::span<const float> head, CacheBlock block, int slot) {
  const size_t first = slot * head.size();
  if (block.type() == TensorType::F16) return kernels.to_f16(head, block.halves(first));
  if (block.type() == TensorType::BF16) {
    std::ranges::transform(head, block.halves(first), float_to_bf16);
    return;
  }
  for (size_t i = 0; i < head.size(); i += kGroupSize) {
    if (block.type() == TensorType::Q8_0)
      *block.scale(first + i) = kernels.to_q8(&head[i], block.codes(first + i));
    else
      store_q4_0(head.subspan(i, kGroupSize), block, first + i);
  }
}

}  // namespace

void rotate_and_cache_row(const KernelSet& kernels, const RotaryArgs& args, int row,
                          float* scratch) {
  const HeadTransform& transform = args.transform;
  const HeadShape& shape = args.batch.shape();
  const QueryTile& token = args.batch.rows()[row];
  const size_t size = shape.size;
  float* cos_sin = scratch + size;
  const size_t pairs = (size - transform.unrotated) / 2;
  fill_cos_sin(transform, token.rope(), pairs, cos_sin);

  const auto read = [&](int head, Norm norm, float* out) {
    std::copy_n(args.qkv.row(row) + head * size, size, out);
    if (transform.bias != nullptr)
      for (size_t i = 0; i < size; ++i) out[i] += transform.bias[head * size + i];
    if (norm.weight != nullptr) kernels.normalise({out, size}, norm, out);
  };
  const auto read_rotated = [&](int head, Norm norm, float* out) {
    read(head, norm, out);
    rotate(cos_sin, pairs, transform.pairs, out);
    if (spreads_keys(args.cache)) hadamard({out, size});
  };

  for (int head = 0; head < shape.heads; ++head)
    read_rotated(head, transform.q_norm, row_of(args.queries, row) + head * size);
  const int all_heads = args.qkv.cols / shape.size;
  if (all_heads == shape.heads) return;
  for (int head = 0; head < shape.kv_heads; ++head) {
    const CachePage page = args.batch.find(args.cache, token, token.position / kPageTokens, head);
    read_rotated(shape.heads + head, transform.k_norm, scratch);
    store(kernels, {scratch, size}, page.keys, token.position % kPageTokens);
    if (args.cache.values == args.cache.keys) continue;
    read(all_heads - shape.kv_heads + head, transform.v_norm, scratch);
    store(kernels, {scratch, size}, page.values, token.position % kPageTokens);
  }
}

void rotate_and_cache_latent(const KernelSet& kernels, const RopeCacheLatentOp& op, int row) {
  constexpr size_t kPairs = kRopeColumns / 2;
  const auto& batch = static_cast<const CpuBatch&>(op.batch);
  const QueryTile& token = batch.rows()[row];
  float cos_sin[kRopeColumns];
  fill_cos_sin({.frequencies = op.frequencies}, token.rope(), kPairs, cos_sin);
  const auto append_rotated = [&](const float* end, float* head) {
    std::copy(end - kRopeColumns, end, head + kLatentSize);
    rotate(cos_sin, kPairs, op.pairs, head + kLatentSize);
  };

  const size_t heads = batch.shape().heads;
  float* query = static_cast<float*>(op.queries.data) + row * heads * kLatentKeySize;
  for (size_t head = 0; head < heads; ++head, query += kLatentKeySize) {
    std::copy_n(op.absorbed.row(row) + head * kLatentSize, kLatentSize, query);
    append_rotated(op.heads.row(row) + (head + 1) * (op.heads.cols / heads), query);
  }
  float key[kLatentKeySize];
  kernels.normalise({op.compressed.row(row), kLatentSize}, op.norm, key);
  append_rotated(op.compressed.row(row) + kLatentKeySize, key);
  store(kernels, key, batch.find(op.cache, token, token.position / kPageTokens, 0).keys,
        token.position % kPageTokens);
}

void undo_rope(const float* cos_sin, int head_size, std::span<float> heads) {
  for (size_t end = head_size; end <= heads.size(); end += head_size) {
    float* columns = &heads[end - kRopeColumns];
    for (int i = 0; i < kRopeColumns; i += 2) {
      const float a = columns[i];
      const float b = columns[i + 1];
      columns[i] = a * cos_sin[i] + b * cos_sin[i + 1];
      columns[i + 1] = b * cos_sin[i] - a * cos_sin[i + 1];
    }
  }
}

}  // namespace tessera::cpu
