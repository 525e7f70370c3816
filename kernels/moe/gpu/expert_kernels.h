// The kernels of a mixture of experts. A *pair* is a row and one of its experts, counted as Routes
// lists them.
#pragma once

#include <cstdint>

#include "kernels/gemm/gpu/gemm.h"
#include "kernels/gemm/gpu/grouping.h"
#include "kernels/moe/ops.h"

namespace tessera::gpu {

struct Routing {
  Routes routes;
  // [rows, count]. If they are given, the first kernel to need `routes` computes and writes them.
  const float* logits = nullptr;
  int count = 0;
  Router router;
};

// All of a mixture for a few rows, whose pairs each read their own expert.
struct Pairwise {
  Routing routing;
  Normed source;  // If `source.x` has no data, the input is `x`.
  HalfRows x;
  Segment gate_up, down;  // As in a Grouping.
  Output hidden;          // Gated, with a row for each pair.
  Output out;
};

void mix_pairwise_scalar(Queue& queue, const Pairwise& mixture);
void grouped_scalar(Queue& queue, const Product& product, const Grouping& groups);

// By default, the portable set.
struct ExpertKernels {
  void (*pairwise)(Queue&, const Pairwise&) = mix_pairwise_scalar;
  // With more pairs than this for each expert, too many weights would be read twice.
  float pairwise_load = 1;
  void (*grouped)(Queue&, const Product&, const Grouping&) = grouped_scalar;
  // The values of Grouping::tokens that `grouped` takes.
  int narrow_bundle = kScalarTokens;
  int wide_bundle = kScalarTokens;
};

// The most bytes of one input row that ExpertKernels::pairwise takes.
inline constexpr int kPairwiseRowBytes = 32 << 10;

// Where sort_pairs() writes.
struct SortedPairs {
  Bundle* bundles = nullptr;
  int bundle_count = 0;  // most_bundles()
  int bundle_tokens = 0;
  int32_t* places = nullptr;  // [pair]
  int32_t* sources = nullptr;
  float* units = nullptr;
};

constexpr int most_bundles(int pairs, int experts, int bundle_tokens) {
  return (pairs < experts ? pairs : experts) + pairs / bundle_tokens;
}

// expert_routing.cu

// The router's product for one row and f16 weights, spread over many blocks. `source` and `x` are
// as in Pairwise.
void score_one_row(Queue& queue, const Normed& source, const HalfRows& x, const Segment& router,
                   float* logits);
void choose_experts(Queue& queue, const Routing& routing);
// The order within an expert varies from run to run. No result depends on it.
void sort_pairs(Queue& queue, const Routing& routing, const float* row_units,
                const SortedPairs& sorted);
// `results` has a row for each place.
void add_up_pairs(Queue& queue, const float* results, const int32_t* places, Routes routes,
                  Tensor out, Write write);

}  // namespace tessera::gpu
