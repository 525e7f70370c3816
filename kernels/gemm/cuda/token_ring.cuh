// How the input of gemm_mma.cu reaches the B operand.
#pragma once

#include "kernels/arch/cuda/mma.cuh"
#include "kernels/gemm/gpu/gemm.h"
#include "kernels/gemm/gpu/grouping.h"
#include "kernels/quant/gpu/tiles.cuh"

namespace tessera::gpu {

inline constexpr int kOctet = 8;  // The tokens of one mma.
// Tiles whose steps' means make one operand.
inline constexpr int kRunTiles = ByteRows::kMeansRun / kTileSteps;

// A ring of the input's tiles in shared memory. `S` has kBytes, kScaled, kTokens and kThreads.
template <class S>
class TokenRing {
  // Two blocks must fit in an RTX card's shared memory.
  static constexpr int kStages = !S::kBytes && S::kTokens > kSmallTileTokens ? 2 : 3;
  static constexpr int kRowBytes = kTileCols * (S::kBytes ? 1 : 2);
  static constexpr int kChunks = kRowBytes / kChunkBytes;
  static constexpr int kPassTokens = S::kThreads / kChunks;
  static constexpr int kPasses = ceil_div(S::kTokens, kPassTokens);
  static constexpr int kStageBytes = S::kTokens * (kRowBytes + (S::kScaled ? sizeof(float2) : 0));
  static constexpr int kMeansRowBytes = 2 * ByteRows::kMeansRun;
  static constexpr int kMeansBytes = S::kBytes ? S::kTokens * kMeansRowBytes : 0;

 public:
  static constexpr int kSharedBytes =
      kStages * kStageBytes + 2 * kMeansBytes + S::kTokens * sizeof(uint32_t);

  struct Stage {
    uint8_t* data;

    GPU_INLINE SharedTile<kRowBytes> rows(int first) const { return {data + first * kRowBytes}; }
    // The B operands of four chunks.
    GPU_INLINE uint4 values(int octet, int chunk) const {
      return load_matrices(rows(octet * kOctet).at(lane_id() % 8, chunk + lane_id() / 8));
    }
    GPU_INLINE float* scales(int token) const {
      return reinterpret_cast<float*>(rows(S::kTokens).data) + 2 * token;
    }
  };

  GPU_INLINE TokenRing(const HalfRows& x, const ByteRows& bytes, const Grouping& groups,
                       const ExpertTile& expert_tile, int first_tile, int tiles)
      : x_(x), bytes_(bytes), first_tile_(first_tile), tiles_(tiles) {
    if (threadIdx.x < S::kTokens)
      input_row(threadIdx.x) = groups.source(
          min(expert_tile.first + static_cast<int>(threadIdx.x), expert_tile.end - 1));
    __syncthreads();
  }

  template <bool kMeans>
  GPU_INLINE void fill() const {
#pragma unroll 1
    for (int index = 0; index < kStages - 1; ++index) copy<kMeans>(index, index);
  }

  // Waits for a tile. Also refills the previous stage, which every warp has now left.
  template <bool kMeans>
  GPU_INLINE Stage await(int index) {
    await_copies<kStages - 2>();
    __syncthreads();
    copy<kMeans>(index + kStages - 1, slot_);
    slot_ = slot_ + 1 == kStages ? 0 : slot_ + 1;
    return stage(slot_);
  }

  // The step means of the run that holds tile `index`, with one column for each step.
  GPU_INLINE static uint8_t* means(unsigned index, int token) {
    return stage(kStages).data + index / kRunTiles % 2 * kMeansBytes + token * kMeansRowBytes;
  }

 private:
  GPU_INLINE static Stage stage(int slot) { return {dynamic_shared() + slot * kStageBytes}; }

  // In shared memory, as the addresses that follow from it would take a dozen registers.
  GPU_INLINE static uint32_t& input_row(int token) {
    return reinterpret_cast<uint32_t*>(stage(kStages).data + 2 * kMeansBytes)[token];
  }

  template <bool kMeans>
  GPU_INLINE void copy(unsigned index, int slot) const {
    if (index < tiles_) {
      copy_values(first_tile_ + index, stage(slot));
      if constexpr (S::kScaled) copy_factors<kMeans>(index, stage(slot));
    }
    commit_copies();
  }

  GPU_INLINE void copy_values(unsigned input, Stage to) const {
    const int token = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
    if (S::kTokens < kPassTokens && token >= S::kTokens) return;
    const auto* values = S::kScaled ? reinterpret_cast<const uint8_t*>(bytes_.values)
                                    : reinterpret_cast<const uint8_t*>(x_.values);
    const uint32_t row_bytes = x_.stride * (S::kScaled ? kRowBytes / kTileCols : 2);
    values += input * kRowBytes + chunk * kChunkBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      copy_async(to.rows(pass * kPassTokens).at(token, chunk),
                 values + size_t{input_row(pass * kPassTokens + token)} * row_bytes);
  }

  template <bool kMeans>
  GPU_INLINE void copy_factors(unsigned index, Stage to) const {
    static_assert(S::kTokens <= S::kThreads);
    if (S::kTokens < S::kThreads && threadIdx.x >= S::kTokens) return;
    const unsigned input = first_tile_ + index, row = input_row(threadIdx.x);
    const float* scales = bytes_.scales + 2 * (input * x_.rows + row);
#pragma unroll
    for (int group = 0; group < (S::kBytes ? 2 : 1); ++group)
      copy_word_async(to.scales(threadIdx.x) + group, scales + group, true);
    if (!kMeans || index % kRunTiles != 0) return;
    const uint16_t* run = bytes_.means + (row * bytes_.means_stride() + input * kTileSteps);
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk)
      copy_async(means(index, threadIdx.x) + chunk * kChunkBytes, run + 8 * chunk);
  }

  const HalfRows& x_;
  const ByteRows& bytes_;
  const int first_tile_, tiles_;
  int slot_ = kStages - 1;
};

}  // namespace tessera::gpu
