// How a dense kernel, whose blocks each take a run of tokens, serves a grouped product too.
#pragma once

#include "kernels/gpu/grouping.h"
#include "kernels/gpu/intrinsics.cuh"
#include "kernels/gpu/operand.h"

namespace tessera::gpu {

template <int kTokens>
int count_bundles(const Grouping& groups, const HalfRows& x) {
  return groups.bundles != nullptr ? groups.count : ceil_div(x.rows, kTokens);
}

// A dense product is that of a lone expert. In a grouped one this waits for the kernel before.
template <int kTokens>
GPU_INLINE Bundle bundle_at(const Grouping& groups, const HalfRows& x, int index) {
  if (groups.bundles == nullptr) return {0, index * kTokens, min((index + 1) * kTokens, x.rows)};
  await_inputs();
  return groups.bundles[index];
}

// What emit() needs to know of the input.
GPU_INLINE HalfRows units_of(const Grouping& groups, const HalfRows& x, const Bundle& bundle) {
  return {.units = groups.bundles != nullptr ? groups.units : x.units, .rows = bundle.end};
}

}  // namespace tessera::gpu
