// RoPE and the KV cache write on the CPU.
#pragma once

#include "kernels/attention/ops.h"
#include "kernels/device/cpu/kernel_set.h"

namespace tessera::cpu {

struct RotaryArgs {
  Slice qkv;
  const HeadTransform& transform;
  const CpuBatch& batch;
  KvLayer cache;
  Tensor queries;
};

// RopeCacheOp for one row. `scratch` holds two heads.
void rotate_and_cache_row(const KernelSet& kernels, const RotaryArgs& args, int row,
                          float* scratch);
void rotate_and_cache_latent(const KernelSet& kernels, const RopeCacheLatentOp& op, int row);

// The inverse RoPE of AttentionOptions::cos_sin, on one token's output.
void undo_rope(const float* cos_sin, int head_size, std::span<float> heads);

}  // namespace tessera::cpu
