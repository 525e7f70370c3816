// DeepSeek-V4's ops on a GPU: the portable kernels, and the indexer's scoring, which differs
// between architectures.
#pragma once

#include <cstdint>

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/sparse_attention/compressor_ops.h"

namespace tessera::gpu {

class GpuDevice;
struct KernelSet;

// Rows of scores are padded to this, so a kernel may write whole tiles of them.
inline constexpr int kScorePadding = 256;

// The scores of some of a step's rows. Only tokens that see more than `top` keys need any, and what
// lies past a token's keys may be anything.
struct Scores {
  float* data = nullptr;
  int stride = 0;
  int first_row = 0, end_row = 0;
  int ratio = 0, top = 0;

  constexpr int rows() const { return end_row - first_row; }
  constexpr int keys_at(int position) const { return (position + 1) / ratio; }
  constexpr float* of(int row) const {
    return data + static_cast<size_t>(row - first_row) * stride;
  }
};

struct Scoring {
  BatchView batch;
  HalfRows queries;
  Slice weights;
  KvLayer cache;
  Scores out;
};

struct CompressorKernels {
  void (*score)(Stream&, const Scoring&);
};

const CompressorKernels* mma_compressor();
const CompressorKernels* wgmma_compressor();
const CompressorKernels* rdna3_compressor();
const CompressorKernels* rdna4_compressor();

void fill_rope_table(Stream& stream, const float* frequencies, const BatchView& batch,
                     Tensor cos_sin);
void cache_keys(Stream& stream, const KeyInputs& inputs, const BatchView& batch);
void rotate_queries(Stream& stream, const QueryInputs& inputs);
void score_scalar(Stream& stream, const Scoring& scoring);
void choose_top(Stream& stream, const Scores& scores, const BatchView& batch, int32_t* rows,
                int32_t* counts);

// For the self-test. Throws if these kernels choose other rows than the portable ones.
void test_indexer(GpuDevice& device, const KernelSet& kernels);

}  // namespace tessera::gpu
