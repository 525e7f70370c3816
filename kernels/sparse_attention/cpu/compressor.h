// The part of DeepSeek-V4's indexer that has a SIMD version.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/device/cpu/kernel_set.h"
#include "kernels/sparse_attention/compressor_ops.h"

namespace tessera::cpu {

// One token's indexer heads, side by side. Those past the last are zero.
struct IndexQuery {
  int heads = 0;
  float weights[kMaxIndexHeads] = {};
  float columns[kIndexHeadSize][kMaxIndexHeads] = {};
};

// Gives a score for each F16 key.
void score_keys_simd(const IndexQuery& query, std::span<const uint16_t* const> keys, float* scores);

}  // namespace tessera::cpu
