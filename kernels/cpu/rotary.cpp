#include "kernels/cpu/rotary.h"

#include <algorithm>
#include <cmath>

namespace tessera::cpu {
namespace {

// The cosines of a position's angles, then their sines, both times the gain.
void fill_turns(const HeadTransform& transform, int position, size_t pairs, float* turns) {
  for (size_t i = 0; i < pairs; ++i) {
    const float angle = static_cast<float>(position) * transform.frequencies[i];
    turns[i] = std::cos(angle) * transform.rope_gain;
    turns[pairs + i] = std::sin(angle) * transform.rope_gain;
  }
}

void rotate(const float* turns, size_t pairs, RopePairs pairing, float* head) {
  const size_t step = pairing == RopePairs::kAdjacent ? 2 : 1;
  const size_t partner = pairing == RopePairs::kAdjacent ? 1 : pairs;
  for (size_t i = 0; i < pairs; ++i, head += step) {
    const float a = head[0];
    const float b = head[partner];
    const float cosine = turns[i];
    const float sine = turns[pairs + i];
    head[0] = a * cosine - b * sine;
    head[partner] = a * sine + b * cosine;
  }
}

}  // namespace

void rotate_and_cache_row(const KernelSet& kernels, const RotaryArgs& args, int row,
                          float* scratch) {
  const HeadTransform& transform = args.transform;
  const HeadShape& shape = args.batch.shape();
  const QueryTile& token = args.batch.rows()[row];
  const size_t size = shape.size;
  float* turns = scratch + size;
  fill_turns(transform, token.position, size / 2, turns);

  const auto read = [&](int head, float* out) {
    std::copy_n(row_of(args.qkv, row) + head * size, size, out);
    if (transform.bias != nullptr)
      for (size_t i = 0; i < size; ++i) out[i] += transform.bias[head * size + i];
  };
  const auto read_rotated = [&](int head, Norm norm, float* out) {
    read(head, out);
    if (norm.weight != nullptr) kernels.normalise({out, size}, norm, out);
    rotate(turns, size / 2, transform.pairs, out);
  };

  for (int head = 0; head < shape.heads; ++head)
    read_rotated(head, transform.q_norm, row_of(args.queries, row) + head * size);
  for (int head = 0; head < shape.kv_heads; ++head) {
    const size_t slot = args.batch.offset(token, token.position / kPageTokens, head) +
                        token.position % kPageTokens * size;
    read_rotated(shape.heads + head, transform.k_norm, scratch);
    kernels.to_f16({scratch, size}, static_cast<uint16_t*>(args.cache.keys) + slot);
    read(shape.heads + shape.kv_heads + head, scratch);
    kernels.to_f16({scratch, size}, static_cast<uint16_t*>(args.cache.values) + slot);
  }
}

}  // namespace tessera::cpu
