// The MoE kernels of a GPU. A *pair* is a row and one of its experts, counted as Routes lists them.
#pragma once

#include <cstdint>

#include "kernels/gemm/gpu/gemm.h"
#include "kernels/gemm/gpu/grouping.h"
#include "kernels/moe/gpu/expert_form.h"
#include "kernels/moe/ops.h"

namespace tessera::gpu {

struct Routing {
  Routes routes;
  // [rows, count]. If they are given, the first kernel to need `routes` computes and writes them.
  const float* logits = nullptr;
  int count = 0;
  Router router;
};

// The arguments of a whole MoE layer in decode, where each pair reads its own expert.
struct Pairwise {
  Routing routing;
  HalfRows x;
  Segment gate_up, down;  // As in a Grouping.
  Output hidden;          // Gated, with a row for each pair.
  Output out;
  ExpertForm form;
  // Only with ExpertKernels::split_tiles:
  Segment up;           // If it has data, `gate_up` has only the gate.
  int split_tiles = 0;  // Of gate and up.
};

bool moe_pairwise_scalar(Stream& stream, const Pairwise& moe);
void grouped_scalar(Stream& stream, const Gemm& gemm, const Grouping& groups);

// By default, the portable set.
struct ExpertKernels {
  // False if the experts are too wide for it, which only one with `split_tiles` may say.
  bool (*pairwise)(Stream&, const Pairwise&) = moe_pairwise_scalar;
  // How decode splits the columns of a GEMM of so many strips. If this is given, `grouped` can give
  // the bits that `pairwise` does, so decode uses it for rows that share many experts.
  int (*split_tiles)(const Stream&, const Segment&, int strips) = nullptr;
  void (*grouped)(Stream&, const Gemm&, const Grouping&) = grouped_scalar;
  // The values of Grouping::tokens that `grouped` takes.
  int small_tile_tokens = kScalarTokens;
  int large_tile_tokens = kScalarTokens;
  // In decode, for experts that have few of `pairs` each: the bits of `grouped`, from smaller
  // expert tiles. `gemv_tile_tokens` gives their size, or 0 if `grouped` is the better kernel.
  void (*grouped_gemv)(Stream&, const Gemm&, const Grouping&) = nullptr;
  int (*gemv_tile_tokens)(const Stream&, const ExpertShape&, int pairs) = nullptr;
};

// The most bytes of one input row that ExpertKernels::pairwise takes, and the most experts of a row
// with `split_tiles`.
inline constexpr int kPairwiseRowBytes = 32 << 10;
inline constexpr int kPairwiseSlots = 12;

// Where sort_pairs() writes.
struct SortedPairs {
  ExpertTile* expert_tiles = nullptr;
  int expert_tile_count = 0;  // max_expert_tiles()
  int expert_tile_tokens = 0;
  int32_t* places = nullptr;  // [pair]
  int32_t* sources = nullptr;
  float* row_scales = nullptr;
};

constexpr int max_expert_tiles(int pairs, int experts, int expert_tile_tokens) {
  return (pairs < experts ? pairs : experts) + pairs / expert_tile_tokens;
}

// expert_routing.cu

// The router's GEMV in decode, for f16 weights: many small blocks, whose sums do not depend on the
// other rows. If `source.x` has no data, the input is `x`. Further blocks normalise `for_experts`,
// if its `x` has data.
void score_rows(Stream& stream, const Normed& source, const HalfRows& x, const Segment& router,
                Tensor logits, const Normed& for_experts);
void choose_experts(Stream& stream, const Routing& routing);
// Sorts the pairs by expert. The order within an expert varies from run to run. No result depends
// on it.
void sort_pairs(Stream& stream, const Routing& routing, const float* input_scales,
                const SortedPairs& sorted);
// `results` has a row for each place.
void add_up_pairs(Stream& stream, const float* results, const int32_t* places, Routes routes,
                  Tensor out, Write write);

}  // namespace tessera::gpu
